package Regent::Test::Records;

use v5.26;
use warnings;
use experimental 'signatures';

# A long history, made of copies of a failover that a release recorded.

use Exporter 'import';
use Path::Tiny 'path';
use Regent::Test::Util 'checkout';

our @EXPORT_OK = qw(write_records stored_ids);

use constant MODEL => '20261227-055717.766';

# Returns the ids, oldest first.
sub write_records ($directory, $count) {
    my $text = checkout->child('t/fixtures/format-1/history-' . MODEL . '.json')->slurp_raw;
    my @ids  = map { sprintf '20200101-0000%02d.%03d', $_ / 1000, $_ % 1000 } 1 .. $count;
    path($directory)->mkpath({ mode => oct 700 });
    path($directory, "history-$_.json")->append_raw($text =~ s/\Q${\ MODEL}/$_/gr) for @ids;
    return @ids;
}

sub stored_ids ($directory) {
    my @ids = sort map { $_->basename =~ /\Ahistory-(.*)\.json\z/ } path($directory)->children;
    return @ids;
}

1;
