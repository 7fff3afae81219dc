#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# What a person is told: the size of a loss, and the advice on host_timeout.

use Test::More;
use Regent::Decide::Silences 'about_silences';
use Regent::Decide::Verdict 'size_of_loss';

my $UUID = 'c' x 36;

sub size ($flavor, $winner, $old, %more) {
    my %record = (flavor => $flavor, gtids => $winner, end => { file => 'bin.000001', pos => 100 });
    return
        scalar size_of_loss(\%record,
        { flavor => $flavor, gtid_mode => length $old ? 'ON' : 'OFF', gtids => $old, %more });
}

is size(mysql   => "$UUID:1-5",    "$UUID:1-9"),          'at least 4 transactions', 'MySQL counts its GTIDs';
is size(mariadb => '0-1-5',        '0-1-6'),              'at least 1 transaction',  'MariaDB, its sequence numbers';
is size(mariadb => '0-2-5,0-1-20', '0-2-5,0-1-22,7-1-3'), 'at least 5 transactions', 'in each domain';
is size(mysql   => '',             '', binlog => { file => 'bin.000001', pos => 350 }), 'at least 250 bytes of binlog',
    'without GTIDs, bytes';
is size(mysql => '', '', binlog => { file => 'bin.000002', pos => 350 }), undef, 'and across files, nothing';

sub advice ($host_timeout, @longest) {
    my %days = map { $_ => { host => $longest[$_], server => 2 } } 0 .. $#longest;
    my ($finding) = about_silences({ failure_timeout => 3, host_timeout => $host_timeout }, { silences => \%days });
    return $finding && "$finding->{severity}: $finding->{remedy}";
}

is advice(undef), undef, 'no advice without a record';
like advice(undef, 0), qr/\Anote: host_timeout=0\.5 .* A week/, 'the shortest, with caution, after a quiet day';
like advice(undef, 0.41, (0) x 6), qr/\Anote: host_timeout=0\.9 .*sooner\.\z/, 'twice the longest silence';
is advice(undef, 2), 'note: ', 'none that would gain nothing';
like advice(0.5, 0.41), qr/\Awarning: Set host_timeout=0\.9/, 'a warning if the setting is too close';

done_testing;
