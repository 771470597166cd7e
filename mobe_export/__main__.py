from mobe_export.cli import main

main(prog_name="mobe-export")
