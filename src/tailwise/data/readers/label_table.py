"""A label table (CSV, TSV, xlsx, xls or ods), with one row per image or box."""

from tailwise.data.readers.base import ReadRequest, is_file_with_suffix
from tailwise.data.samples import ImageSet
from tailwise.data.tables.conversion import convert_tables
from tailwise.data.tables.file_index import FileIndex
from tailwise.data.tables.files import TABLE_SUFFIXES, read_table_file


def can_read(request: ReadRequest) -> bool:
    """Return whether the source is a delimited text file or a workbook."""
    return is_file_with_suffix(request.data, *TABLE_SUFFIXES)


def read_samples(request: ReadRequest) -> ImageSet:
    """Read the table, and find its images in and below its directory."""
    index = FileIndex(request.get_image_directory(request.data.parent))
    return convert_tables([(table, index) for table in read_table_file(request.data, index, request.options)], request)
