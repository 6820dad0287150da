# A process pool runs this file again in each of its processes, by its path and under another name.
if __name__ == "__main__":
    from .cli import main

    main()
