def length(completions):
    return [len(text.encode()) for text in completions]
