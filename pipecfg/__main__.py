from pipecfg.cli import main

main(prog_name="pipecfg")
