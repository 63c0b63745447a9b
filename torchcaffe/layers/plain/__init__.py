"""Small modules that stand in where torch has none.

`to_source` prints them as they are here, so they use only torch and the standard
library. Pickles name them: never move or rename one.
"""
