"""What tools/book.py builds the site with."""
