"""`optimum-cli export mobe`. It is installed where optimum looks for its commands."""

from argparse import REMAINDER, ArgumentParser

from optimum.commands.base import BaseOptimumCLICommand, CommandInfo
from optimum.commands.export.base import ExportCommand


class MobeExportCommand(BaseOptimumCLICommand):  # type: ignore[misc]
    COMMAND = CommandInfo(name="mobe", help="Make a mixture-of-experts model smaller, for ONNX.")

    @staticmethod
    def parse_args(parser: ArgumentParser) -> None:
        parser.add_argument("-m", "--model", required=True, help="A folder or a hub id.")
        parser.add_argument("output", help="FILE.onnx, or a folder for model.onnx.")
        parser.add_argument("options", nargs=REMAINDER, help="Any of `mobe-export convert`'s.")

    def run(self) -> None:
        from mobe_export.cli import main

        out = self.args.output
        out += "" if out.lower().endswith(".onnx") else "/model.onnx"
        main(["convert", "--in", self.args.model, "--out", out, *self.args.options], "mobe-export")


REGISTER_COMMANDS = [(MobeExportCommand, ExportCommand)]
