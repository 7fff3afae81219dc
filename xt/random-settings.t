#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# Green means ready, on clusters with random settings: each has a tail to rescue, and its primary crashes. Whenever
# `status` exited 0, the failover must be whole. SEEDS=1..200 picks the clusters.

use lib 't/lib';
use Test::More;
use Regent::Test;
use Regent::Test::Case;
use Regent::Test::Settings 'draw_settings';

use constant SETTINGS_EACH => 6;

my @SOFTWARE = (('mariadb') x 6, qw(5.7 8.0 8.4 9));

sub options_by_server (@settings) {
    my %options;
    for my $setting (grep { $_->{option} } @settings) {
        $options{"server$_"} = { ($options{"server$_"} // {})->%*, $setting->{option}->@* } for $setting->{servers}->@*;
    }
    return \%options;
}

sub apply ($setting, $database) {
    $database->sql("SET GLOBAL $setting->{global}")                                     if $setting->{global};
    $database->sql('STOP SLAVE', "CHANGE MASTER TO $setting->{channel}", 'START SLAVE') if $setting->{channel};
    return $setting->{spoil} && $setting->{spoil}->($database);
}

# Returns whether status was green.
sub play ($cluster, @settings) {
    my $box = cluster(%$cluster, each => options_by_server(@settings));
    my ($primary, @replicas) = my @databases = $box->databases;

    # Channels first: a time limit on statements can keep a receiver from starting again.
    for my $setting (grep({ $_->{channel} } @settings), grep { !$_->{channel} } @settings) {
        apply($setting, $databases[$_ - 1]) for $setting->{servers}->@*;
    }
    insert_rows($primary->sql('INSERT INTO app.writes (id) VALUES (1)'), 5);
    for my $replica (@replicas) {
        wait_until "$replica has applied what it can",
            sub { $replica->has_reached($primary) || $replica->replication->{Last_SQL_Errno} };
    }
    my $monitor = $box->start_regent('monitor')->await_output(qr/watching|cannot tell/);
    wait_until 'the monitor knows the process', sub { $box->memory->{processes}{$primary} }
        if $monitor->output =~ /watching/;

    my $status = $box->regent('status', '--json');
    if ($status->exit_code) {
        ok scalar(grep { $_->{spoil} || $_->{name} =~ /ignored/ } @settings),
            'status is red, with cause: ' . codes_in($status->json->{blockers})
            or diag $status->output;
        return 0;
    }
    for my $replica (@replicas) {
        $replica->sql('STOP SLAVE IO_THREAD');
        insert_rows($primary, 10);
    }
    $primary->crash;
    is_replaced($box, $primary, \@replicas, rows => 25);
    return 1;
}

my ($from, $to) = ($ENV{SEEDS} // '1..200') =~ /(\d+)/g;
my $green = 0;
for my $seed ($from .. $to) {
    srand $seed;
    my %cluster  = (software => $SOFTWARE[rand @SOFTWARE], gtid => int rand 2, workers => 2 * int rand 2);
    my $kind     = "$cluster{software} " . ($cluster{gtid} ? 'gtid' : 'position');
    my @settings = draw_settings($kind, SETTINGS_EACH);
    my $names    = join ', ', map { "$_->{name} (@{$_->{servers}})" } @settings;
    srand;
    scenario "seed $seed, $kind, $cluster{workers} workers: $names" => sub { $green += play(\%cluster, @settings) };
}
note "$green of ${\ ($to - $from + 1)} clusters were green";

done_testing;
