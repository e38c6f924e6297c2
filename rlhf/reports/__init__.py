"""This package writes the HTML report and the model card, from a run folder alone."""
