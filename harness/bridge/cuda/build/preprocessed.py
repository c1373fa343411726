"""Read the preprocessor's output: the file that each part came from, and its functions."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Final, NamedTuple

# A marker's flags 1 and 2 say how includes nest, which no longer holds once a file is left out.
_LINE_MARKER: Final = re.compile(r'(\n# \d+ "(.*)")(?: [12])?([ 34]*)(?=\n)')

_LITERAL: Final = (
    r'R"(?P<fence>[^(\s"]{0,16})\((?s:.*?)\)(?P=fence)"'
    r'|"(?:[^"\\\n]|\\.)*"'
    r"|'(?:[^'\\\n]|\\[^\n][0-9a-fA-F]*)'"
)
_PUNCTUATION: Final = re.compile(rf"[{{}}();]|{_LITERAL}")
_BRACES: Final = re.compile(rf"[{{}}]|{_LITERAL}")
_DIRECTIVE: Final = re.compile(r"^#.*", re.MULTILINE)
_PARENTHESES: Final = re.compile(r"\([^()]*\)")
_ANGLES: Final = re.compile(r"<[^<>]*>")
_SCOPE: Final = re.compile(r'\b(namespace|class|struct|union)\b|\bextern\s*"C(\+\+)?"\s*$')
# In an outline, `@` stands for a pair of parentheses with all that they hold.
_FUNCTION: Final = re.compile(r"\w[^=]*@(\s|const|noexcept|override|final|&)*(->[^=]*)?")


class Section(NamedTuple):
    """A line marker, and the text up to the next one."""

    file: str
    marker: str
    text: str


def sections_of(text: str) -> list[Section]:
    parts = _LINE_MARKER.split(f"\n{text}")
    return [
        Section(re.sub(r"\\(.)", r"\1", file) if "\\" in file else file, marker + flags, body)
        for marker, file, flags, body in zip(
            *(parts[start::4] for start in (1, 2, 3, 4)), strict=True
        )
    ]


def joined(sections: Iterable[Section]) -> str:
    return "".join(section.marker + section.text for section in sections)


@dataclass(frozen=True)
class Definition:
    """A function that is defined in a namespace or a class."""

    head: str  # all of it that comes before the body
    in_template: bool
    start: int  # just after the opening brace
    end: int  # at the closing brace


def _outline(head: str) -> str:
    for brackets, sign in ((_PARENTHESES, "@"), (_ANGLES, "")):
        replaced = 1
        while replaced:
            head, replaced = brackets.subn(sign, head)
    return head.replace("__attribute__@", "").strip()


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for token in _BRACES.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return token.start()
    return None


def definitions_in(text: str) -> Iterator[Definition]:
    """The functions that are plain to recognise. Lambdas and some constructors are left out."""
    scopes_are_templates: list[bool] = []
    position = head_start = open_parentheses = 0
    while token := _PUNCTUATION.search(text, position):
        position = token.end()
        open_parentheses += {"(": 1, ")": -1}.get(token[0], 0)
        if open_parentheses or token[0] not in ("{", "}", ";"):
            continue
        if token[0] == "}":
            del scopes_are_templates[-1:]
        elif token[0] == "{":
            head = _DIRECTIVE.sub("", text[head_start : token.start()])
            outline = _outline(head)
            is_template = any(scopes_are_templates) or "template" in head
            if _SCOPE.search(outline) and not _FUNCTION.fullmatch(outline):
                scopes_are_templates.append(is_template)
            elif (end := _closing_brace(text, position)) is not None:
                if _FUNCTION.fullmatch(outline):
                    yield Definition(head, is_template, position, end)
                position = end + 1
        head_start = position


def without_bodies(text: str, is_unwanted: Callable[[Definition], bool]) -> str:
    """Empty the bodies of some functions. Every other line keeps its number."""
    pieces, position = [], 0
    for definition in filter(is_unwanted, definitions_in(text)):
        lines = text[definition.start : definition.end].split("\n")
        directives = [line if line.startswith("#") else "" for line in lines[1:]]
        pieces += [text[position : definition.start], "\n".join(["", *directives])]
        position = definition.end
    return "".join([*pieces, text[position:]])
