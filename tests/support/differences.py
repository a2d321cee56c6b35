ROWS = {}


def row_of(case, error):
    return None
