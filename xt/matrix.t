#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

use lib 't/lib';

# Every server version, in both modes. ONLY=8.4 picks by name. tools/setup-extra installs 9.7 and the other MariaDBs.

use Test::More;
use Regent::Test::Scenario qw(relay_logs_only staggered_crash switches);

for my $software (qw(mariadb mariadb-10.5 mariadb-11.8 5.7 8.0 8.4 9 9.7)) {
    for my $gtid (0, 1) {
        my @cluster = (software => $software, gtid => $gtid);
        my %run     = (
            'crash, rows, parallel'   => sub { staggered_crash(@cluster, workers => 4) },
            'crash, statements'       => sub { staggered_crash(@cluster, options => { binlog_format => 'STATEMENT' }) },
            'host lost'               => sub { relay_logs_only(@cluster, workers => 4 * $gtid) },
            'switches'                => sub { switches(3, @cluster, workers  => 4) },
            'switches with semi-sync' => sub { switches(3, @cluster, semisync => 1) },
        );
        my $prefix = "$software, " . ($gtid ? 'GTID' : 'file/position');
        subtest "$prefix: $_" => $run{$_} for grep { "$prefix: $_" =~ ($ENV{ONLY} // '.') } sort keys %run;
    }
}

done_testing;
