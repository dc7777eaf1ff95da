from accel_emu.cli.main import main

main()
