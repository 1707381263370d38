"""Finds the files in a folder that its owner would want indexed."""

import codecs
import io
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from runyard.kit.secret_patterns import is_secret_file

if TYPE_CHECKING:
    from dulwich.ignore import Pattern

# In rising order of precedence.
IGNORE_FILES = (".git/info/exclude", ".gitignore", ".ignore", ".runyardignore")
# What Windows, Office and macOS leave in folders.
LITTER = ("~$*", "Thumbs.db", "desktop.ini", "__MACOSX", ".DS_Store")
GENERATED_FILES = (
    *("*.lock", "*-lock.json", "*-lock.yaml", "go.sum", "*.min.js", "*.min.css", "*.js.map", "*.css.map"),
    *("*.pyc", "*.class", "*.jar", "*.o", "*.so", "*.dll", "*.exe", "*~", "*.bak", "*.orig", "*.swp"),
)
GENERATED_FOLDERS = ("node_modules", "bower_components", "__pycache__", "site-packages", "*.egg-info", "venv", "dist")
# A virtual environment or a cache, under any name, holds one of these.
GENERATED_MARKS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", "CMakeCache.txt")
# Among other papers, `vendor` or `build` may well hold documents. Beside a project's files it does not.
PROJECT_OUTPUTS = ("build", "_build", "_site", "target", "out", "obj", "vendor", "Pods", "coverage", "htmlcov")
PROJECT_MARKS = (
    *(".git", ".gitignore", "node_modules", "package.json", "pyproject.toml", "setup.py", "requirements.txt"),
    *("Cargo.toml", "go.mod", "pom.xml", "build.gradle*", "composer.json", "Gemfile", "Podfile", "*.csproj"),
    *("Makefile", "CMakeLists.txt"),
)
SECRET = "a secret, by its name (--allow-secrets takes it)"


class Rule(NamedTuple):
    folder: Path
    source: str
    pattern: "Pattern"


@dataclass
class Walk:
    exclude: Sequence[str] = ()
    ignore: bool = True
    allow_secrets: bool = False
    # Why, for each file or folder. A folder's name ends with a slash.
    left_out: dict[str, str] = field(default_factory=dict)

    def files(self, root: Path) -> Iterator[tuple[str, Path]]:
        """Each with its path within the folder. An unreadable folder is an error, or --prune would drop its files."""
        real = root.resolve()
        return self._files(root, real, "", _inherited_rules(real) if self.ignore else [])

    def _files(self, folder: Path, real: Path, prefix: str, rules: list[Rule]) -> Iterator[tuple[str, Path]]:
        paths = sorted(folder.iterdir())
        rules = [*rules, *_rules_in(real)] if self.ignore else []
        project = any(_among(path.name, PROJECT_MARKS) for path in paths)
        for path in paths:
            name = prefix + path.name
            if _among(path.name, [*LITTER, *self.exclude]) or _among(name, self.exclude):
                continue
            if cause := self._objection(real / path.name, rules, project):
                self.left_out[f"{name}/" if path.is_dir() else name] = cause
            elif path.is_dir():
                yield from self._files(path, real / path.name, f"{name}/", rules)
            else:
                yield name, path

    def _objection(self, path: Path, rules: list[Rule], project: bool) -> str:
        if path.name.startswith("."):
            return "hidden"
        if path.is_dir() and path.is_symlink():
            return "a link to a folder, which is not followed"
        if not (self.allow_secrets or path.is_dir()) and any(map(is_secret_file, (path.name, os.path.realpath(path)))):
            return SECRET
        if rule := _deciding(rules, path):
            return f"ignored by {rule.source} (--no-ignore takes it)" if rule.pattern.is_exclude else ""
        if self.ignore and _is_generated(path, project):
            return "a dependency or generated (--no-ignore takes it)"
        return ""


def _among(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def _is_generated(path: Path, project: bool) -> bool:
    if not path.is_dir():
        return _among(path.name, GENERATED_FILES)
    named = _among(path.name, GENERATED_FOLDERS) or (project and path.name in PROJECT_OUTPUTS)
    return named or any((path / mark).exists() for mark in GENERATED_MARKS)


def _rules_in(folder: Path) -> Iterator[Rule]:
    for source in IGNORE_FILES:
        if (path := folder / source).is_file():
            from dulwich.ignore import IgnoreFilter, read_ignore_patterns

            lines = io.BytesIO(path.read_bytes().removeprefix(codecs.BOM_UTF8))
            yield from (Rule(folder, source, each) for each in IgnoreFilter(read_ignore_patterns(lines)).patterns)


def _deciding(rules: list[Rule], path: Path) -> Rule | None:
    is_folder, names = path.is_dir(), {folder: os.fsencode(path.relative_to(folder)) for folder in path.parents}
    return next((rule for rule in reversed(rules) if rule.pattern.matches(names[rule.folder], is_folder)), None)


def _inherited_rules(root: Path) -> list[Rule]:
    """Those of the repository that the folder is in. Whoever names an ignored folder wants it all the same."""
    line = [root, *root.parents]
    top = next((depth for depth, folder in enumerate(line) if (folder / ".git").exists()), 0)
    rules: list[Rule] = []
    for depth in range(top, 0, -1):
        rules += _rules_in(line[depth])
        if (rule := _deciding(rules, line[depth - 1])) and rule.pattern.is_exclude:
            return []
    return rules
