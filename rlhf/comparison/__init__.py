"""`rlhf evaluate` and `rlhf generate`: a finished model beside its baseline."""
