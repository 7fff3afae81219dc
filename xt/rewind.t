#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# The rewind's property test on every version, with and without GTIDs and compression. SEEDS=1..5 picks the workloads.
# Then a manager that is killed at each step, and what the size of the table costs.

use lib 't/lib';
use Test::More;
use Regent::Test::Case;
use Regent::Test;
use Regent::Test::Rewind qw(depose_with kill_at_each_step random_rewinds rewind_of);

my ($from, $to) = ($ENV{SEEDS} // '1..5') =~ /(\d+)/g;

my %COMPRESSED = (
    mariadb => { log_bin_compress => 1, log_bin_compress_min_len => 10 },
    '5.7'   => { binlog_checksum  => 'NONE' },
    map { $_ => { binlog_transaction_compression => 1, binlog_row_metadata => 'FULL' } } qw(8.0 8.4 9 9.7),
);

for my $software (sort keys %COMPRESSED) {
    for my $gtid (1, 0) {
        my $options = $gtid ? {} : $COMPRESSED{$software};
        scenario "$software, gtid=$gtid @{[%$options]}" =>
            sub { random_rewinds([$from .. $to], software => $software, gtid => $gtid, options => $options) };
    }
}

for my $setup (['8.4', 1], ['8.4', 0], ['mariadb', 0]) {
    my ($software, $gtid) = @$setup;
    scenario "$software, gtid=$gtid: a manager that is killed" =>
        sub { kill_at_each_step(software => $software, gtid => $gtid) };
}

scenario 'a small table and a large one' => sub {
    my $box = cluster(gtid => 1, size => 2);
    my ($primary) = $box->databases;
    $box->write_config(repl_password => $box->repl_password);
    for my $rows (1_000, 1_000_000) {
        $primary->sql("INSERT IGNORE INTO app.writes SELECT seq, REPEAT('x', 100) FROM app.seq_1_to_$rows");
        my $winner = depose_with($box, $primary,
            sub { $primary->sql("UPDATE app.writes SET body = 'lost' WHERE id = $_") for 1 .. 100 });
        my $record = rewind_of($box, $primary, '--yes', '--json')->json;
        is $primary->value(q{SELECT COUNT(*) FROM app.writes WHERE body = 'lost'}), 0, '100 updates are taken back';
        note "with $rows rows, that took $record->{seconds} s";
        $primary = $winner;
    }
};

done_testing;
