"""The model file: a zip archive of JSON and arrays that loads without running code."""
