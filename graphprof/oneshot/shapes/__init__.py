"""Running a model on shapes alone, without the arithmetic whose result nothing reads."""
