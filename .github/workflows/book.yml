name: book

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: pages # One at a time, and none is cut short while it publishes.

jobs:
  address:
    runs-on: ubuntu-latest
    timeout-minutes: 5
    outputs:
      repository: ${{ steps.read.outputs.repository }}
    steps:
      - uses: actions/checkout@v5
      - id: read
        shell: python
        run: |
          import os, tomllib
          with open("pyproject.toml", "rb") as project:
              address = tomllib.load(project)["tool"]["gradclinic"]["repository"]
          with open(os.environ["GITHUB_OUTPUT"], "a") as output:
              print(f"repository={address}", file=output)

  build:
    needs: address
    # Skipped until tools/stamp.py sets the address, and in a fork that has not set its own.
    if: needs.address.outputs.repository == format('{0}/{1}', github.server_url, github.repository)
    runs-on: ubuntu-latest
    timeout-minutes: 20
    env:
      TORCH_INDEX: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make book
      - uses: actions/upload-pages-artifact@v4
        with:
          path: build/book

  publish:
    needs: build
    runs-on: ubuntu-latest
    timeout-minutes: 15
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - id: deploy
        uses: actions/deploy-pages@v4
