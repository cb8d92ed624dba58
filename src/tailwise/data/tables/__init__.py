"""Label tables: parsing the file formats, choosing the columns, and matching rows to image files."""
