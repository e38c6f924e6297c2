"""This package holds small helpers that several others use."""
