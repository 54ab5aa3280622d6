from pathlib import Path

import pytest

from bench.cells.errors import InputError
from bench.io.gene_list import read_genes

GENES = ("CD4", "HLA-A", "MT-CO1")


def read(text, encoding="utf-8"):
    Path("genes.csv").write_bytes(text.encode(encoding))
    return read_genes(Path("genes.csv"))


@pytest.mark.parametrize(
    "text",
    [
        "CD4\nHLA-A\nMT-CO1",
        "\ufeffCD4 \r\nHLA-A\r\n\r\nMT-CO1\r\n\r\n",
        "CD4, HLA-A, MT-CO1\n",
        "Gene symbol\nCD4\nHLA-A\nMT-CO1\n",
        "gene;;\nCD4;;\nHLA-A;;\nMT-CO1;;\n;;\n",
        ",0\n0,CD4\n1,HLA-A\n2,MT-CO1\n",  # Series.to_csv()
        "0\nCD4\nHLA-A\nMT-CO1\n",  # With index=False
        ",gene_ids,means\nCD4,ENSG1,0.5\nHLA-A,ENSG2,1e-3\nMT-CO1,ENSG3,\n",  # adata.var.to_csv()
        '""\nCD4\nHLA-A\nMT-CO1\n',  # adata.var[[]].to_csv()
        '"","x"\n"1","CD4"\n"2","HLA-A"\n"3","MT-CO1"\n',  # write.csv
        '"x"\n"1" "CD4"\n"2" "HLA-A"\n"3" "MT-CO1"\n',  # write.table
        "marker\tscore\nCD4\t1,5\nHLA-A\t2\nMT-CO1\t3\n",
    ],
)
def test_a_list_reads_the_same_however_it_was_saved(text):
    assert read(text) == GENES


@pytest.mark.parametrize(
    ("text", "encoding", "words"),
    [
        ("\n \n", "utf-8", "is empty"),
        ("id,symbol\nENSG1,CD4\nENSG2,CD8A\n", "utf-8", "one has 'ENSG1', and one 'CD4'"),
        ("CD4\nCD8A\n", "utf-16", "in UTF-8"),
    ],
)
def test_a_file_that_cannot_be_read_for_sure_is_refused(text, encoding, words):
    with pytest.raises(InputError, match=words):
        read(text, encoding)
