"""Parse what lies outside the bodies of functions."""

import codecs
import re
from functools import partial
from typing import Final

from kernelgauge.engines.ptx.syntax.body import parse_body
from kernelgauge.engines.ptx.syntax.declarations import parse_variables
from kernelgauge.engines.ptx.syntax.nodes import ParsedModule, PtxFunction, PtxSyntaxError, Variable
from kernelgauge.engines.ptx.syntax.operands import NAME, excerpt, parse_integer, split_list

# A string or a comment that is not closed runs to the end of its line or of the text.
_STRING_OR_COMMENT: Final = re.compile(r'"(?:[^"\\\n]++|\\.)*+"?|//[^\n]*+|/\*.*?(?:\*/|\Z)', re.S)
_PART: Final = re.compile(
    rf"""\s*+(?:
        \.version\s++(?P<version>[0-9]++\.[0-9]++)
      | \.target\s++(?P<target>\w++)(?:\s*+,\s*+\w++)*+
      | \.address_size\s++(?P<address_size>32|64)
      | \.file\s++(?P<file>[0-9]{{1,9}})\s++"(?P<path>(?:[^"\\\n]++|\\.)*+)"[^\n]*+
      | \.section\s++[\w.]++\s*+\{{[^{{}}]*+\}}
      | \.(?:pragma|alias)\b[^;]*+;
      | (?:\.(?:visible|weak|extern)\s*+)?\.(?P<kind>entry|func)\b\s*+
            (?:\((?P<results>[^()]*+)\)\s*+)?(?P<name>{NAME})\s*+(?:\((?P<parameters>[^()]*+)\))?
            (?P<directives>(?:\s*+\.pragma\b[^;]*+;|\s*+\.\w++[\s\w,]*+)*+)\s*+(?P<end>[;{{])
      | (?P<variable>\.[^;]*+);
      | ; | \Z
    )""",
    re.X | re.A,
)
_DIRECTIVE: Final = re.compile(r"\.pragma\b[^;]*+;|\.(\w++)([\s\w,]*+)", re.A)
_BRACE: Final = re.compile(r"[{}]")
_ESCAPE: Final = re.compile(r"(?:\\[0-3][0-7]{2})+|\\(.)")


def _without_comment(match: re.Match[str]) -> str:
    """A comment keeps its line breaks, so that messages have the right line."""
    text = match[0]
    return text if text[0] == '"' else " " + "\n" * text.count("\n")


def _unescaped(match: re.Match[str]) -> str:
    """A path's bytes beyond ASCII are written in octal."""
    if match[1]:
        return match[1]
    return codecs.decode(
        bytes(int(octal, 8) for octal in match[0].split("\\")[1:]), errors="replace"
    )


def _parse_parameters(text: str | None) -> tuple[Variable, ...]:
    return tuple(variable for item in split_list(text or "") for variable in parse_variables(item))


class _ModuleParser:
    def __init__(self, text: str) -> None:
        self._text = _STRING_OR_COMMENT.sub(_without_comment, text)
        self._header: dict[str, str] = {}
        self._files: dict[int, str] = {}
        self._variables: dict[str, Variable] = {}
        self._functions: dict[str, PtxFunction] = {}
        self._at, self._line = 0, 1

    def parse(self) -> ParsedModule:
        try:
            while self._at < len(self._text):
                self._read_part()
        except PtxSyntaxError as error:
            self._advance(len(self._text) - len(self._text[self._at :].lstrip()))
            raise PtxSyntaxError(f"line {self._line} of the PTX: {error}") from None
        header = self._header
        if "version" not in header or "target" not in header:
            raise PtxSyntaxError("the text is not PTX: it has no .version or no .target")
        address_size = int(header.get("address_size", 32))
        parts = self._files, self._variables, self._functions
        return ParsedModule(header["version"], header["target"], address_size, *parts)

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_part(self) -> None:
        match = _PART.match(self._text, self._at)
        if match is None:
            raise PtxSyntaxError(
                f"expected a directive, and found {excerpt(self._text[self._at :])}"
            )
        if match["kind"]:
            self._read_function(match)
            return
        if match["variable"]:
            for variable in parse_variables(match["variable"]):
                if not variable.is_extern or variable.name not in self._variables:
                    self._variables[variable.name] = variable
        elif match["file"]:
            self._files[int(match["file"])] = _ESCAPE.sub(_unescaped, match["path"])
        elif match.lastgroup:
            self._header[match.lastgroup] = match[match.lastgroup]
        self._advance(match.end())

    def _read_function(self, match: re.Match[str]) -> None:
        name = match["name"]
        results = _parse_parameters(match["results"])
        parameters = _parse_parameters(match["parameters"])
        directives = {
            word: tuple(map(parse_integer, split_list(values)))
            for word, values in _DIRECTIVE.findall(match["directives"])
            if word
        }
        self._advance(match.end())
        body = None
        if match["end"] == "{":
            end = self._closing_brace(name)
            body = partial(parse_body, self._text[self._at : end], self._line, results + parameters)
            self._advance(end + 1)
        if body is not None or name not in self._functions:
            is_kernel = match["kind"] == "entry"
            function = PtxFunction(name, is_kernel, parameters, results, directives, body)
            self._functions[name] = function

    def _closing_brace(self, name: str) -> int:
        depth = 1
        for brace in _BRACE.finditer(self._text, self._at):
            depth += 1 if brace[0] == "{" else -1
            if not depth:
                return brace.start()
        raise PtxSyntaxError(f"the body of {name} is not closed")


def parse(text: str) -> ParsedModule:
    """Raises PtxSyntaxError, and so may the first use of each function's `body`."""
    return _ModuleParser(text).parse()
