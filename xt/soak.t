#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# Faults for 20 minutes (or MINUTES), while the service's memory, descriptors and processes must stay level.

use lib 't/lib';
use List::Util qw(max sum0);
use Path::Tiny 'path';
use Test::More;
use Regent::Test;
use Regent::Test::Fleet;
use Regent::Test::Util 'descendants';

my $fleet   = Regent::Test::Fleet->new;
my @boxes   = map { $fleet->add("cluster$_", size => 3, gtid => $_ % 2, settings => { failover_cooldown => 0 }) } 1, 2;
my $service = $fleet->start;

my @FAULTS = (
    sub ($box, $primary, $) {
        my $known = $box->history('failover');
        $primary->crash;
        $box->await_operation(failover => $known + 1);
        $primary->start;
    },

    # Without GTIDs, a MariaDB replica that is killed while it applies may repeat a transaction.
    sub ($box, $primary, $replica) { $box->await_replicas($primary, $replica); $replica->crash; $replica->start },
    sub ($box, @) { $box->regent('switch', '--yes') },
    sub ($box, $primary, $) { $primary->host->stop_sshd; $primary->host->start_sshd },
    sub ($box, $primary, $) {
        $primary->dbh->do("KILL $_")
            for $primary->column(q{SELECT id FROM information_schema.processlist WHERE user = 'regent'});
    },
);

sub await_rest ($box) {
    my $is_whole = sub {
        my ($status) = grep { $_->{cluster} eq $box->name } $fleet->statuses;
        my $sessions = grep { descendants($_->host->sshd_pid) } $box->databases;
        $status->{ok} && !$status->{trouble} && $sessions == 3 && $box->database($status->{primary});
    };
    return eval { wait_until 'the cluster is whole', $is_whole, 120 } // die $@, explain([$fleet->statuses]),
        substr $service->stderr, -6000;
}

# The least of a few readings, since a login or a request may be under way.
sub footprint () {
    my %least;
    for (1 .. 5) {
        my @pids = ($service->pid, descendants($service->pid));
        my %now  = (
            processes   => scalar @pids,
            descriptors => scalar(map { glob "/proc/$_/fd/*" } @pids),
            kilobytes   => sum0(
                map {
                    (eval { path("/proc/$_/status")->slurp } // '') =~ /RssAnon:\s+(\d+)/
                } @pids
            ),
        );
        $least{$_} = $now{$_} for grep { $now{$_} < ($least{$_} // 1e12) } keys %now;
        $fleet->http(GET => '/metrics');
        sleep 1;
    }
    return \%least;
}

my ($deadline, $faults, @samples) = (time + 60 * ($ENV{MINUTES} // 20), 0);
while (time < $deadline) {
    for my $box (@boxes) {
        for my $fault (@FAULTS) {
            my $primary = await_rest($box);
            insert_rows($primary, 5);
            $fault->($box, $primary, (grep { $_ ne $primary } $box->databases)[$faults++ % 2]);
        }
        my $primary = await_rest($box);
        $box->await_replicas($primary, grep { $_ ne $primary } $box->databases);
    }
    push @samples, footprint;
    note join ' ', $faults, map { "$_=$samples[-1]{$_}" } sort keys $samples[-1]->%*;
}

# The first quarter is warm-up: modules are loaded, and buffers reach their size.
cmp_ok scalar @samples, '>=', 4, 'the last sample is not one of the early ones';
my @early = @samples[@samples / 4 .. @samples / 2];
for my $what (qw(processes descriptors kilobytes)) {
    cmp_ok $samples[-1]{$what}, '<=', ($what eq 'kilobytes' ? 1.02 : 1) * max(map { $_->{$what} } @early),
        "no growth in $what over $faults faults";
}
for my $box (@boxes) {
    my $primary = await_rest($box);
    is_intact(
        $box,
        primaries => [$primary],
        replicas  => [grep { $_ ne $primary } $box->databases],
        rows      => 5 * $faults / @boxes
    );
}
unlike $service->stop->stderr, qr/unexpected|is not watched| at \S+ line \d/, 'no watcher failed';

done_testing;
