"""Messages ↔ the text and the tokens that a model's own chat template makes of them."""
