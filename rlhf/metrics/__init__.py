"""Episodes → figures, and figures → the terminal."""
