"""One file for each library, which calls `register_adapter` for the library's classes.

A file is named after the library's top-level package. It is imported when discovery first meets an object whose class,
or one of its bases, comes from that package, so nothing lists the files.
"""
