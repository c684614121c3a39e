class RecordError(ValueError):
    pass
