"""Every setting, by component. Nothing here imports torch, so a misspelt setting is refused at once."""
