from mobe_runtime.cli import main

main()
