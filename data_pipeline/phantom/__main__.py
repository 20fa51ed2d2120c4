from data_pipeline.phantom import main

if __name__ == "__main__":
    main()
