from specrace.speculation.drafters.corpus import CorpusIndex as CorpusIndex  # MOVED
