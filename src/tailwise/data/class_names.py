"""Detection of class names that are probably two spellings of one class."""

import difflib
import re
import unicodedata
from collections import defaultdict

import numpy as np

from tailwise.data.near_duplicates.graph import find_connected_components, link_equal_values, list_component_members


def find_similar_names(names: list[str]) -> list[list[str]]:
    """Return the sets of names that differ only in case, accents, punctuation, a plural or one typo."""
    keys = [re.sub(r"[^\w+]|_|[\u0300-\u036f]", "", unicodedata.normalize("NFKD", name.casefold())) for name in names]
    keys = [key.removesuffix("s") if len(key) > 3 else key for key in keys]
    links = link_equal_values(keys).tolist()
    # Two keys within one edit of each other have a common form with at most one character deleted.
    indices_by_form: defaultdict[str, list[int]] = defaultdict(list)
    for index, key in enumerate(keys):
        if 5 <= len(key) <= 100:
            for form in {key, *(key[:position] + key[position + 1 :] for position in range(len(key)))}:
                links += [[other, index] for other in indices_by_form[form][:20] if _is_typo(keys[other], key)]
                indices_by_form[form].append(index)
    components = find_connected_components(len(names), np.array(links, int).reshape(-1, 2))
    return [[names[index] for index in members] for members in list_component_members(components)]


def _is_typo(first: str, second: str) -> bool:
    """Return False for distinct words: `Shirt` and `T-Shirt`, `grade1` and `grade2`, or `castle` and `cattle`."""
    has_same_numbers = re.findall(r"\d+", first) == re.findall(r"\d+", second)
    is_substitution = len(first) == len(second) and sorted(first) != sorted(second)
    is_other_word = first[0] != second[0] or (is_substitution and (first[:-1] == second[:-1] or len(first) < 7))
    return has_same_numbers and not is_other_word and difflib.SequenceMatcher(None, first, second).ratio() > 0.79
