"""What only the lessons need: small models, data, pictures and exercises."""

from gradclinic.course.cache_replay import replay_cache_bug
from gradclinic.course.cpp import compile_cpp
from gradclinic.course.data import digits
from gradclinic.course.dot import show_dot
from gradclinic.course.exercises import exercise
from gradclinic.course.fat_binary import (
    arch_matrix,
    arch_targets,
    compile_kernel,
    describe_toolkit,
    installed_architectures,
    predict,
)
from gradclinic.course.gpu import SimulatedGPU, on_real_gpu
from gradclinic.course.machine import this_machine
from gradclinic.course.models import autoencoder_and_critic, small_unet, unet_inputs
from gradclinic.course.practice_cases.case import practice
from gradclinic.course.precision import draw_float_formats, draw_gradient_sizes
from gradclinic.course.progress_bar import progress
from gradclinic.course.ranks import on_ranks
from gradclinic.course.shared_memory import shared_memory_chart
from gradclinic.course.training_pictures import curve_and_account, interpolations, loss_curves
from gradclinic.course.trials import trial
from gradclinic.course.vae import load_vae
from gradclinic.toolchain.arch_list import arch_list_for
from gradclinic.toolchain.installed import describe_build
from gradclinic.views import style as colours
from gradclinic.views.picture import new_figure, picture
from gradclinic.views.table import Table
from gradclinic.widgets.controls import controls

__all__ = [
    "SimulatedGPU",
    "Table",
    "arch_list_for",
    "arch_matrix",
    "arch_targets",
    "autoencoder_and_critic",
    "colours",
    "compile_cpp",
    "compile_kernel",
    "controls",
    "curve_and_account",
    "describe_build",
    "describe_toolkit",
    "digits",
    "draw_float_formats",
    "draw_gradient_sizes",
    "exercise",
    "installed_architectures",
    "interpolations",
    "load_vae",
    "loss_curves",
    "new_figure",
    "on_ranks",
    "on_real_gpu",
    "picture",
    "practice",
    "predict",
    "progress",
    "replay_cache_bug",
    "shared_memory_chart",
    "show_dot",
    "small_unet",
    "this_machine",
    "trial",
    "unet_inputs",
]
