from pytest_gpushard.cli import main

main()
