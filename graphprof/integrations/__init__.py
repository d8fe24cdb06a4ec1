"""One file for each library, which calls `register_adapter` for the library's classes.

A file is named after the library's top-level package. It is imported when discovery first meets an object whose class,
or one of its bases, comes from that package, so nothing lists the files.
"""

# Models that run no torch op, which would give them away where no search finds them. So their classes are watched
# before any file is loaded. By package: the class, and how the names of its entries begin.
RUNTIMES = {
    "onnxruntime": ("InferenceSession", ("run",)),
    "xgboost": ("Booster", ("predict", "inplace_predict")),
    "lightgbm": ("Booster", ("predict",)),
}
