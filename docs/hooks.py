"""What MkDocs adds to the pages in this folder: the README as the first page, a page for each other
file that is linked to, and a reference from the docstrings. MkDocs then checks all links.
"""

import html
import importlib
import inspect
import posixpath
import re
import typing
from pathlib import Path

import typer.main
from mkdocs.structure.files import File

from covey.cli.commands import app

ROOT = Path(__file__).parents[1]
LINK = re.compile(r"(?s:```.*?```)|`[^`\n]*`|(?<=\]\()(?P<target>(?!\w+:)[^)#\s]+)")
PROMISED = {line.partition("(")[0] for line in (ROOT / "tests/surface.txt").read_text().split("\n")}


def on_files(files, config):
    sources = {}  # the other files of the repository that have a page
    written = {file.src_uri: f"docs/{file.src_uri}" for file in files.documentation_pages()}
    pages = {
        page: with_links(page, path, sources)
        for page, path in {"index.md": "README.md", **written}.items()
    }
    reference = dict(reference_pages("covey")) | {"reference/command.md": command_page()}
    for page, text in (pages | reference | sources).items():
        if page in written:
            files.remove(files.get_file_from_path(page))
        files.append(File.generated(config, page, content=text))
    contents = pages["index.md"].rpartition("\n## Manual\n")[2]
    linked = [page for page in re.findall(r"\]\(([^)#]+)", contents) if page in written]
    manual = [{"Overview": "index.md"}, *dict.fromkeys([*linked, *written])]
    config.nav = [{"Manual": manual}, {"Reference": list(reference)}, {"Files": sorted(sources)}]
    return files


def with_links(page, path, sources):
    """A page's text, with links that lead within the site. A broken one stays broken."""

    def moved(link):
        if not link["target"]:
            return link[0]
        target = posixpath.normpath(posixpath.join(posixpath.dirname(path), link["target"]))
        if target.startswith("docs/") or target == "README.md":
            found = target.removeprefix("docs/").replace("README", "index")
        elif (file := ROOT / target).is_file():
            code = f"````{file.suffix[1:]}\n{file.read_text('utf-8')}````"
            sources[found := f"files/{target}.md"] = f"# {target}\n\n{code}\n"
        else:
            return link[0]
        return posixpath.relpath(found, posixpath.dirname(page) or ".")

    return LINK.sub(moved, (ROOT / path).read_text("utf-8"))


def reference_pages(path):
    """The pages of a module and of its public submodules. It imports them, since decorators give
    many functions their real signatures."""
    module = importlib.import_module(path)
    public = {f"{path}.{name}": getattr(module, name) for name in module.__all__}
    parts = [f"# {path}", docstring(module)]
    for name, value in public.items():
        if inspect.ismodule(value):
            continue
        parts += entry("##", name, value)
        for member in dir(value) if inspect.isclass(value) else ():
            if f"{name}.{member}" in PROMISED:
                parts += entry("###", f"{name}.{member}", getattr(value, member))
    yield f"reference/{path}.md", "\n\n".join(parts)
    for name, value in public.items():
        if inspect.ismodule(value) and hasattr(value, "__all__"):
            yield from reference_pages(name)


def entry(level, name, value):
    short = name.rpartition(".")[2]
    parts = [f"{level} `{short}`"]
    is_called = has_constructor(value) if inspect.isclass(value) else callable(value)
    if is_called and typing.get_origin(value) is None:  # an alias of a type has no signature
        signature = inspect.signature(value)
        plain = [
            each.replace(annotation=each.empty)
            for each in signature.parameters.values()
            if each.name != "self" and not each.name.startswith("_")
        ]
        shown = re.sub(r" at 0x\w+", "", str(inspect.Signature(plain)))
        if len(name + shown) > 80:
            shown = re.sub(r"(?<=^\()|(?<=,) (?=[a-z_*/])", "\n    ", shown)[:-1] + ",\n)"
        parts.append(f"```python\n{name}{shown}\n```")
    own = value.__doc__ is not type(value).__doc__  # a constant has only that of its type
    return [*parts, docstring(value) if own else ""]


def has_constructor(kind):
    own = (base for base in kind.__mro__ if base.__module__.startswith("covey"))
    return any({"__init__", "__new__"} & vars(base).keys() for base in own)


def docstring(value):
    text = inspect.cleandoc(value.__doc__ or "")
    if re.fullmatch(r"\w+\(.*\)|Alias for field number \d+", text):  # made up by Python
        return ""
    return re.sub(
        r"(?m)^>>> (?:.+\n?)+", lambda code: f"\n```pycon\n{code[0].strip()}\n```\n", text
    )


def command_page():
    def sections(name, command):
        yield f"## {name}\n\n{inspect.cleandoc(command.help or '')}\n"
        if command.params:
            yield "| Argument | Meaning | Default |\n|---|---|---|"
        for each in command.params:
            own = getattr(each, "show_default", None)
            default = own if isinstance(own, str) else each.default
            cells = (
                " ".join(f"`{flag}`" for flag in each.opts),
                html.escape(getattr(each, "help", None) or "", quote=False),
                "required" if each.required else default or "",
            )
            yield "".join(f"| {cell} " for cell in cells) + "|"
        yield ""
        for own, inner in getattr(command, "commands", {}).items():
            yield from sections(f"{name} {own}", inner)

    return "\n".join(["# The command's flags\n", *sections("covey", typer.main.get_command(app))])
