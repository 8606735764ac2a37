"""Rewrite a chat template in the part of Jinja that MNN understands.

MNN's engine never reports an error. It passes a value through a filter that it lacks, has no `*` or `%`,
takes `a or b` for a truth value, and indexes nothing but a name. Jinja's own parser reads the template,
and each such expression is written out with loops and helper variables.
"""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jinja2
from jinja2 import nodes

COMPARISONS = {
    "eq": "==", "ne": "!=", "lt": "<", "lteq": "<=", "gt": ">", "gteq": ">=", "in": "in", "notin": "not in",
    "equalto": "==", "sameas": "==", "le": "<=", "ge": ">=", "lessthan": "<", "greaterthan": ">",
}  # fmt: skip
NATIVE_TESTS = ("defined", "undefined", "none", "boolean", "string", "number", "true", "false")
NATIVE_FILTERS = ("tojson", "length", "lower", "upper", "capitalize", "items")
NATIVE_METHODS = ("startswith", "endswith", "split", "strip", "lstrip", "rstrip", "replace")
NATIVE_FUNCTIONS = ("range", "namespace", "strftime_now", "raise_exception")
NATIVE_LOOP = ("index", "index0", "first", "last", "length")
UNDEFINED = "_undefined"
# Gives an expression, and may write statements that must come before it.
Lazy = Callable[[], str]


def literal(value: object) -> str:
    if isinstance(value, str):
        return (
            "'"
            + value.replace("\\", "\\\\").replace("'", "\\'").replace("\n", "\\n").replace("\r", "\\r")
            + "'"
        )
    return str(value).lower()


def parse_template(template: str) -> nodes.Template:
    """With the options that Transformers gives Jinja, whose own tag only marks the assistant's words."""
    plain = re.sub(r"(\{%[-+]?\s*)generation(?=\s*[-+]?%\})", r"\1if true", template)
    plain = re.sub(r"(\{%[-+]?\s*)endgeneration", r"\1endif", plain)
    controls = ["jinja2.ext.loopcontrols"]
    return jinja2.Environment(trim_blocks=True, lstrip_blocks=True, extensions=controls).parse(plain)


class Rewriting:
    """`text` is the new template. `mended` says that the old one uses something that MNN lacks.

    `lacking` names what could not be written out either. `given` holds the variables that Transformers sets.
    """

    def __init__(self, template: str, given: Mapping[str, str | None]) -> None:
        self.mended, self.lacking = False, set[str]()
        self._written: list[str] = []
        self._numbers = itertools.count()
        # For each enclosing loop: its items, and the namespace that says whether to skip or to stop.
        self._loops: list[tuple[str, str]] = []
        tree = parse_template(template)
        self._macros = {macro.name: macro for macro in tree.find_all(nodes.Macro)}
        for name in sorted({each.name for each in tree.find_all(nodes.Name)} & given.keys()):
            self._tags(f"if {name} is not defined", f"set {name} = {literal(given[name])}", "endif")
        self._block(tree.body)
        self.text = "".join(self._written)

    def _tags(self, *tags: str) -> None:
        self._written += [f"{{% {tag} %}}" for tag in tags]

    def _fresh(self) -> str:
        return f"_{next(self._numbers)}"

    def _kept(self, expression: str) -> str:
        """A name for the value, which can be indexed and used twice."""
        if re.fullmatch(r"(?!true|false|none)[A-Za-z_][\w.]*", expression):
            return expression
        self._tags(f"set {(name := self._fresh())} = {expression}")
        return name

    def _lacks(self, what: str, instead: str = UNDEFINED) -> str:
        self.lacking.add(what)
        return instead

    def _block(self, body: Sequence[Any]) -> None:
        for index, node in enumerate(body):
            try:
                self._statement(node)
            except (IndexError, KeyError):  # Jinja too complains only if it gets there.
                self._lacks(f"something in line {node.lineno}")
            if _jumps(node) and body[index + 1 :]:
                self._tags(f"if not {self._loops[-1][1]}.skip")
                self._block(body[index + 1 :])
                self._tags("endif")
                return

    def _statement(self, node: Any) -> None:
        match node:
            case nodes.Output():
                for piece in node.nodes:
                    self._written.append(f"{{{{ {self._text(piece)} }}}}")
            case nodes.If():
                branches = [node, *node.elif_]
                for branch in branches:
                    self._tags(f"if {self._value(branch.test)}")
                    self._block(branch.body)
                    self._tags("else")
                self._block(node.else_)
                self._tags(*["endif"] * len(branches))
            case nodes.For():
                self._loop(node)
            case nodes.Break() | nodes.Continue():
                self.mended, state = True, self._loops[-1][1]
                self._tags(
                    f"set {state}.skip = true", f"set {state}.stop = {literal(type(node) is nodes.Break)}"
                )
            case nodes.Assign():
                self._assign(node.target, self._value(node.node))
            case nodes.AssignBlock() | nodes.FilterBlock():
                self.mended, name = True, self._fresh()
                self._tags(f"macro {name}()")
                self._block(node.body)
                self._tags("endmacro")
                value = self._value(node.filter, f"{name}()") if node.filter else f"{name}()"
                if isinstance(node, nodes.AssignBlock):
                    self._assign(node.target, value)
                else:
                    self._written.append(f"{{{{ {value} }}}}")
            case nodes.Macro():
                self._tags(f"macro {node.name}({', '.join(each.name for each in node.args)})")
                self._block(node.body)
                self._tags("endmacro")
            case nodes.With():
                self.mended = True
                self._tags(f"for {self._fresh()} in [0]")
                for target, source in zip(node.targets, node.values, strict=True):
                    self._assign(target, self._value(source))
                self._block(node.body)
                self._tags("endfor")
            case _:
                self._lacks(f"the tag {type(node).__name__}")

    def _assign(self, target: Any, value: str) -> None:
        if isinstance(target, nodes.Tuple):
            values = self._kept(f"({value})")
            for index, item in enumerate(target.items):
                self._assign(item, f"{values}[{index}]")
        else:
            self._tags(
                f"set {target.name}{f'.{target.attr}' if isinstance(target, nodes.NSRef) else ''} = {value}"
            )

    def _loop(self, node: Any) -> None:
        items, item, state = self._kept(f"({self._value(node.iter)})"), self._fresh(), self._fresh()

        if node.test:
            enclosing = self._kept("(loop)")

            def passes(each: str) -> str:
                self._tags(f"set loop = {enclosing}")
                self._assign(node.target, each)
                return self._value(node.test)

            items = self._select(items, passes)
        jumps = any(map(_jumps, node.body))
        self._tags(*[f"set {state} = namespace(stop=false)"] * jumps, f"for {item} in {items}")
        self._tags(*[f"if not {state}.stop", f"set {state}.skip = false"] * jumps)
        self._assign(node.target, item)
        self._loops.append((items, state))
        self._block(node.body)
        self._loops.pop()
        self._tags(*["endif"] * jumps, "endfor")
        if node.else_:
            self.mended = True
            self._tags(f"if not {items}")
            self._block(node.else_)
            self._tags("endif")

    def _choice(self, condition: str, yes: Lazy, no: Lazy) -> str:
        """Only the side that is chosen is computed."""
        name = self._fresh()
        self._tags(f"if {condition}")
        self._tags(f"set {name} = {yes()}", "else")
        self._tags(f"set {name} = {no()}", "endif")
        return name

    def _fold(self, items: str, first: str, step: Callable[[str, str], str]) -> str:
        """The last of `step(so far, item)`."""
        self.mended, state, item = True, self._fresh(), self._fresh()
        self._tags(f"set {state} = namespace(value={first})", f"for {item} in {items}")
        self._tags(f"set {state}.value = {step(f'{state}.value', item)}", "endfor")
        return f"{state}.value"

    def _map(self, items: str, change: Callable[[str], str]) -> str:
        return self._fold(items, "[]", lambda done, item: f"{done} + [{change(item)}]")

    def _select(self, items: str, keep: Callable[[str], str]) -> str:
        return self._fold(items, "[]", lambda done, item: f"({done} + [{item}]) if {keep(item)} else {done}")

    def _join(self, items: str, gap: str) -> str:
        return self._fold(items, "''", lambda done, item: f"{done} ~ ('' if loop.first else {gap}) ~ {item}")

    def _text(self, node: Any) -> str:
        """MNN would print True, None and lists as JSON, and an undefined value as a table."""
        value = self._value(node)
        if isinstance(node, nodes.TemplateData | nodes.Concat) or value.startswith("'"):
            return value
        value = self._kept(value)
        return f"({value} | string if {value} is defined else '')"

    def _value(self, node: Any, body: str = UNDEFINED) -> str:
        """`body` is what the filter of a block works on."""
        match node:
            case None:
                return body
            case nodes.TemplateData():
                return literal(node.data)
            case nodes.Const():
                return self._lacks("fractions", "0") if isinstance(node.value, float) else literal(node.value)
            case nodes.Name():
                return node.name
            case nodes.List() | nodes.Tuple():
                return f"[{', '.join(self._value(item) for item in node.items)}]"
            case nodes.Dict():
                return (
                    f"{{ {', '.join(f'{self._value(p.key)}: {self._value(p.value)}' for p in node.items)} }}"
                )
            case nodes.Concat():
                return f"({' ~ '.join(self._text(piece) for piece in node.nodes)})"
            case nodes.Not() | nodes.Neg() | nodes.Pos():
                return f"({node.operator} {self._value(node.node)})"
            case nodes.And() | nodes.Or():
                left = self._kept(self._value(node.left))
                decided = left if isinstance(node, nodes.Or) else f"not {left}"
                return self._choice(decided, lambda: left, lambda: self._value(node.right))
            case nodes.BinExpr():
                return self._arithmetic(node.operator, self._value(node.left), self._value(node.right))
            case nodes.CondExpr():
                self.mended |= node.expr2 is None
                sides = (lambda: self._value(node.expr1)), (lambda: self._value(node.expr2))
                return self._choice(self._value(node.test), *sides)
            case nodes.Compare():
                values = [self._value(each) for each in (node.expr, *(op.expr for op in node.ops))]
                pairs = zip(node.ops, values, values[1:], strict=False)
                return f"({' and '.join(f'{a} {COMPARISONS[op.op]} {b}' for op, a, b in pairs)})"
            case nodes.Getattr():
                if isinstance(node.node, nodes.Name) and node.node.name == "loop" and self._loops:
                    return self._about_loop(node.attr)
                return f"{self._kept(self._value(node.node))}.{node.attr}"
            case nodes.Getitem():
                whole = self._kept(self._value(node.node))
                if isinstance(key := node.arg, nodes.Slice):
                    ends = (self._value(end, "") for end in (key.start, key.stop, key.step))
                    return f"{whole}[{':'.join(ends)}]"
                return self._item(whole, self._value(key))
            case nodes.Test():
                return self._test(node.name, self._value(node.node), self._arguments(node)[0])
            case nodes.Filter():
                return self._filter(node.name, self._value(node.node, body), *self._arguments(node))
            case nodes.Call(node=nodes.Getattr() as method):
                return self._method(
                    method.attr, self._kept(self._value(method.node)), self._arguments(node)[0]
                )
            case nodes.Call(node=nodes.Name() as function):
                return self._call(function.name, *self._arguments(node))
        return self._lacks(f"the expression {type(node).__name__}")

    def _arguments(self, node: Any) -> tuple[list[str], dict[str, str]]:
        def settled(argument: Any) -> str:
            value = self._value(argument)
            # It may be used inside a loop of ours, where `loop` means something else.
            return value if isinstance(argument, nodes.Const) else self._kept(f"({value})")

        return [settled(each) for each in node.args], {each.key: settled(each.value) for each in node.kwargs}

    def _item(self, whole: str, key: str) -> str:
        """MNN gives an empty text for `whole[key]` where there is none."""
        if name := re.fullmatch(r"'([A-Za-z_][\w.]*)'", key, re.ASCII):
            return f"{whole}.{name[1]}"
        key = self._kept(key)
        within = f"({key} < {whole} | length and 0 - {key} <= {whole} | length)"
        return f"({whole}[{key}] if ({key} in {whole} if {key} is string else {within}) else {UNDEFINED})"

    def _about_loop(self, name: str) -> str:
        if name in NATIVE_LOOP:
            return f"loop.{name}"
        self.mended, items = True, self._loops[-1][0]
        return {
            "revindex": "(loop.length - loop.index0)",
            "revindex0": "(loop.length - loop.index)",
            "previtem": f"({UNDEFINED} if loop.first else {items}[loop.index0 - 1])",
            "nextitem": f"({UNDEFINED} if loop.last else {items}[loop.index])",
        }.get(name) or self._lacks(f"loop.{name}")

    def _arithmetic(self, operator: str, left: str, right: str) -> str:
        """For whole numbers that are not negative, and for repeating a text."""
        if operator in "+-":
            return f"({left} {operator} {right})"
        self.mended, left, right = True, self._kept(f"({left})"), self._kept(f"({right})")
        if operator == "*":
            return self._fold(
                f"range({right})", f"('' if {left} is string else 0)", lambda done, _: f"{done} + {left}"
            )
        return {
            "//": f"(range({right}, {left} + 1, {right}) | length)",
            "%": f"({left} - range(0, {left} + 1, {right})[-1])",
        }.get(operator) or self._lacks(f"the operator {operator}")

    def _test(self, name: str, value: str, arguments: list[str]) -> str:
        if name in NATIVE_TESTS:
            return f"({value} is {name})"
        value = self._kept(value)
        if name in ("mapping", "iterable", "sequence"):
            table = f"({value} is mapping and {value} is defined)"
            return table if name == "mapping" else f"({table} or {value} is iterable)"
        self.mended = True
        if name in COMPARISONS or name in COMPARISONS.values():
            return f"({value} {COMPARISONS.get(name, name)} {arguments[0]})"
        if name in ("even", "odd", "divisibleby"):
            return f"({self._arithmetic('%', value, [*arguments, '2'][0])} == {int(name == 'odd')})"
        return f"({value} is number)" if name == "integer" else self._lacks(f"the test {name}", "false")

    def _filter(self, name: str, value: str, arguments: list[str], named: dict[str, str]) -> str:
        if name in NATIVE_FILTERS:
            return f"({value} | {name}{f'({_listed(arguments, named)})' if arguments or named else ''})"
        value, given = self._kept(value), [*arguments, *named.values()]
        if name in ("safe", "list"):
            return value
        if name == "string":
            return f"({value} | string if {value} is defined else '')"
        if name == "trim" and not given:
            return f"({value} | trim if {value} is defined else '')"
        self.mended = True
        match name:
            case "first" | "last":
                return self._item(value, "0" if name == "first" else "(0 - 1)")
            case "min" | "max":
                better = "<" if name == "min" else ">"
                return self._fold(
                    value, f"{value}[0]", lambda best, item: f"{item} if {item} {better} {best} else {best}"
                )
            case "count":
                return f"({value} | length)"
            case "reverse":
                return f"{value}[::-1]"
            case "default" | "d":
                fallback, if_empty = [*given, "''"][0], [*given[1:], "false"][0]
                return f"({value} if ({value} if {if_empty} else {value} is defined) else {fallback})"
            case "trim" | "replace":
                return self._method("strip" if name == "trim" else name, value, given)
            case "title":
                return self._join(
                    self._map(f"{value}.split(' ')", lambda word: f"{word} | capitalize"), "' '"
                )
            case "join":
                if "attribute" in named:
                    value = self._filter("map", value, [], {"attribute": named["attribute"]})
                return self._join(value, [*arguments, named.get("d", "''")][0])
            case "map" if "attribute" in named:
                return self._map(value, lambda item: self._item(item, named["attribute"]))
            case "map":
                return self._map(value, lambda item: self._filter(given[0].strip("'"), item, given[1:], {}))
            case "unique":
                return self._fold(
                    value, "[]", lambda done, item: f"{done} if {item} in {done} else {done} + [{item}]"
                )
            case "select" | "reject" | "selectattr" | "rejectattr":
                key, test = (given[0], given[1:]) if name.endswith("attr") else (None, given)

                def keep(item: str) -> str:
                    subject = self._item(item, key) if key else item
                    verdict = self._test(test[0].strip("'"), subject, test[1:]) if test else subject
                    return verdict if name.startswith("select") else f"not {verdict}"

                return self._select(value, keep)
        return self._lacks(f"the filter {name}", value)

    def _method(self, name: str, value: str, given: list[str]) -> str:
        if name in ("startswith", "endswith") and not given[0].startswith("'"):
            options = f"([{given[0]}] if {given[0]} is string else {given[0]})"
            return self._fold(options, "false", lambda found, item: f"{found} or {value}.{name}({item})")
        if name in NATIVE_METHODS and len(given) in {"split": [1], "replace": [2]}.get(name, [0, 1]):
            return f"{value}.{name}({', '.join(given)})"
        self.mended = True
        match name, given:
            case "get", [key, *fallback]:
                found = self._kept(self._item(value, key))
                return f"({found} if {found} is defined else {[*fallback, 'none'][0]})"
            case "lower" | "upper" | "capitalize" | "title" | "items", []:
                return self._filter(name, value, [], {})
            case "keys" | "values", []:
                return self._map(f"{value} | items", lambda pair: f"{pair}[{int(name == 'values')}]")
            case "join", [items]:
                return self._join(items, value)
            case "split", []:
                spaced = f"{value}.replace('\\n', ' ').replace('\\r', ' ').replace('\t', ' ')"
                return self._select(f"{spaced}.split(' ')", lambda word: word)
            case "split" | "rsplit", [gap, count]:
                parts = self._kept(f"{value}.split({gap})")
                cut = self._kept(count if name == "split" else f"({parts} | length - {count})")
                front, back = f"{parts}[:{cut}]", f"{parts}[{cut}:]"
                joined = self._join(back if name == "split" else front, gap)
                fewer = f"{front} + [{joined}]" if name == "split" else f"[{joined}] + {back}"
                return f"(({fewer}) if {parts} | length > {count} else {parts})"
            case "replace", [old, new, count]:
                return self._join(self._method("split", value, [old, count]), new)
        return self._lacks(f"the method {name}")

    def _call(self, name: str, arguments: list[str], named: dict[str, str]) -> str:
        if macro := self._macros.get(name):
            # MNN drops a macro's defaults, and would take a missing argument from the caller's variables.
            defaults = [*[None] * (len(macro.args) - len(macro.defaults)), *macro.defaults]
            for parameter, default in list(zip(macro.args, defaults, strict=True))[len(arguments) :]:
                if parameter.name not in named:
                    self.mended |= default is not None
                    named[parameter.name] = self._value(default)
        elif name == "dict":
            self.mended, name = True, "namespace"
        elif name not in NATIVE_FUNCTIONS:
            self._lacks(f"the function {name}")
        return f"{name}({_listed(arguments, named)})"


def _listed(arguments: list[str], named: dict[str, str]) -> str:
    return ", ".join([*arguments, *(f"{key}={value}" for key, value in named.items())])


def _jumps(node: Any) -> bool:
    """Whether a statement may leave the turn of the loop that it stands in."""
    if isinstance(node, nodes.Break | nodes.Continue):
        return True
    return isinstance(node, nodes.If) and any(map(_jumps, [*node.body, *node.elif_, *node.else_]))
