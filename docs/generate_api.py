"""Write api.md from the docstrings of the public names: `python docs/generate_api.py`."""

import inspect
import re
import textwrap
from pathlib import Path

import tailwise

PAGE_PATH = Path(__file__).with_name("api.md")
INTRODUCTION = """# API reference

```python
import tailwise

help(tailwise.decide)
```

`python docs/generate_api.py` generates this page from the docstrings. Every name is an attribute of `tailwise`.
"""


def format_signature(name, function):
    """Return the call signature, without `self` and module prefixes, and with one parameter per line if it is long."""
    signature = inspect.signature(function)
    parameters = [parameter for parameter in signature.parameters.values() if parameter.name != "self"]
    text = signature.replace(parameters=parameters).format(max_width=100 - len(name), quote_annotation_strings=False)
    text = re.sub(r"Annotated\[(\w+), \w+\([^()]*\)\]", r"\1", re.sub(r"\b(?:[a-z_]\w*\.)+(?=[A-Za-z])", "", text))
    return name + re.sub(r"Optional\[(\w+)\]", r"\1 | None", text)


def format_entry(name, member, level):
    """Return the heading, signature and docstring of a class, function or property."""
    is_callable = not isinstance(member, property) and not (
        inspect.isclass(member) and issubclass(member, dict | Exception)
    )
    signature = format_signature(name, member) if is_callable else name
    return f"{'#' * level} {name}\n\n```text\n{signature}\n\n{textwrap.indent(inspect.getdoc(member), '    ')}\n```\n"


def render_page():
    """Return the content of api.md."""
    sections = [INTRODUCTION]
    for name in tailwise.__all__:
        value = getattr(tailwise, name)
        if isinstance(value, dict):
            sections.append(f"## {name}\n\nA dict from name to `Method`. [The drop-in](drop-in.md) describes each.\n")
            continue
        sections.append(format_entry(name, value, 2))
        for member_name, member in vars(value).items() if inspect.isclass(value) else ():
            is_public = not member_name.startswith("_") and (inspect.isfunction(member) or isinstance(member, property))
            if (
                is_public
                and member.__doc__
                and (isinstance(member, property) or member.__module__.startswith("tailwise"))
            ):
                sections.append(format_entry(f"{name}.{member_name}", member, 3))
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), "utf-8")
