"""This package holds the only code that knows of Accelerate, devices, precision and collectives."""
