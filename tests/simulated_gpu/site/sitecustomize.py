"""Python imports this file at start-up when its folder is on PYTHONPATH, which switches the simulated GPU on."""

from simulated_gpu import startup

startup.install()
