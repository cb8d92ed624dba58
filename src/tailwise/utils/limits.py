"""The largest inputs that Tailwise takes. Anything past them is refused before the work starts."""

MAX_PIXELS = 150_000_000
MAX_IMAGE_BYTES = 2**30
MAX_CLASSES = 10_000
MAX_TABLE_BYTES = 100 * 2**20
MAX_TABLE_CELLS = 20_000_000
MAX_IMAGE_SIZE = 2048
MAX_SETTINGS_BYTES = 20 * 2**20
MAX_STUDY_RUNS = 100_000
