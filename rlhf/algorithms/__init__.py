"""The mathematics of the algorithms lives here, as functions of tensors that touch no model, file or process."""
