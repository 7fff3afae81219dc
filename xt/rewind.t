#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# The rewind's property test on every version, with and without GTIDs and compression. SEEDS=1..5 picks the workloads.

use lib 't/lib';
use Test::More;
use Regent::Test::Case;
use Regent::Test::Rewind 'random_rewinds';

my ($from, $to) = ($ENV{SEEDS} // '1..5') =~ /(\d+)/g;

my %COMPRESSED = (
    mariadb => { log_bin_compress => 1, log_bin_compress_min_len => 10 },
    '5.7'   => { binlog_checksum  => 'NONE' },
    map { $_ => { binlog_transaction_compression => 1, binlog_row_metadata => 'FULL' } } qw(8.0 8.4 9),
);

for my $software (sort keys %COMPRESSED) {
    for my $gtid (1, 0) {
        my $options = $gtid ? {} : $COMPRESSED{$software};
        scenario "$software, gtid=$gtid @{[%$options]}" =>
            sub { random_rewinds([$from .. $to], software => $software, gtid => $gtid, options => $options) };
    }
}

done_testing;
