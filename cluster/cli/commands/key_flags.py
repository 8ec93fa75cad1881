"""The kinds of subcommand that take configuration keys as flags, and list them in their `--help`."""

from typing import Any

from typer.core import TyperCommand


class TakesModelKeys(TyperCommand):
    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        from cluster.cli import key_help

        with formatter.section("Model keys, as flags with a model"):
            formatter.write_dl(key_help.model_rows(is_for_serve=isinstance(self, TakesKeys)), col_max=12)
            formatter.write_paragraph()
            formatter.write_text(key_help.TOKEN_COUNTS)


class TakesKeys(TakesModelKeys):
    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        from cluster.cli import key_help

        super().format_epilog(ctx, formatter)
        with formatter.section("Cluster keys, as flags with a model"):
            formatter.write_dl(key_help.cluster_rows(), col_max=12)
        with formatter.section("API keys, with a model or a file"):
            formatter.write_dl([key_help.API_KEY_ROW], col_max=12)
