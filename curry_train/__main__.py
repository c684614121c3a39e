from curry_train.cli import main

main(prog_name="curry")
