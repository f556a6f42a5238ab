"""The config reference for the docs."""

from pydantic import BaseModel

from runkit.schema import default_text, field_groups, flag_name, help_text


def config_reference(schema: type[BaseModel]) -> str:
    """One Markdown table for each group of flags."""
    lines = []
    for title, fields in field_groups(schema).items():
        lines += [f"## {title}", "", "| Flag | Default | Meaning |", "|---|---|---|"]
        for name, field in fields.items():
            default = default_text(field)
            cells = [f"`{flag_name(name)}`", "required" if default is None else f"`{default}`", help_text(field)]
            lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
        lines.append("")
    return "\n".join(lines)
