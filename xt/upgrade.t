#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# An upgrade at the worst moment: this checkout takes over from the release that stored format 1.
# STORE=files or STORE=etcd runs half of it.

use lib 't/lib';
use Test::More;
use Regent::Test;
use Regent::Test::Etcd;
use Regent::Test::Release;
use Regent::Test::Util 'program';

needs('git, and the released commit', Regent::Test::Release::is_available);

my @STORES = grep { $_ eq ($ENV{STORE} // $_) } qw(files etcd);

# With etcd, the new manager is on another host and learns everything from there.
sub release ($store, %options) {
    needs('etcd', program('etcd')) if $store eq 'etcd';
    return Regent::Test::Release->new(
        box => sandbox(semisync => 1, settings => { failover_cooldown => 0 }, %options),
        $store eq 'etcd' ? (etcd => Regent::Test::Etcd->new(size => 1), home => 'released') : ()
    );
}

# There is no way back to the release, so each round starts from what it alone wrote: the record of one switch.
sub start_afresh ($release) {
    $_->remove_tree({ safe => 0 }) for $release->box->state_dir, $release->state_dir;
    $release->etcd->clear('/regent/') if $release->etcd;
    my $switch = $release->regent('switch', '--yes');
    die $switch->output if $switch->exit_code;
    return $release->regent('history', '--json')->json->{operations};
}

# A later version may add fields to a record, and may not drop or change any.
sub lists_whole ($box, $old_records) {
    my %listed = map { $_->{id} => $_ } $box->regent('history', '--json')->json->{operations}->@*;
    is scalar(@$old_records), 1, 'the release had a record';
    for my $old (@$old_records) {
        my @fields = grep { $_ ne 'format' } keys %$old;
        is_deeply { $listed{ $old->{id} }->%{@fields} }, { $old->%{@fields} }, 'history lists it whole';
        like $box->regent('history', $old->{id})->stdout, qr/\Q$old->{winner}/, 'and shows it';
    }
    return;
}

sub take_over ($release) { return $release->box->start_regent('monitor', $release->etcd_flags) }

sub is_settled ($box, $monitor) {
    ok wait_until('status is green', sub { !$box->regent('status')->exit_code }), 'status is green';
    ok !$box->state_dir->child('journal.json')->exists,                           'no journal is left';
    unlike $monitor->stop->output, qr/unexpected| at \S+ line \d+/, 'the monitor met nothing unexpected';
    return;
}

sub upgrade_in_failover ($release, $step, %how) {
    my $box         = $release->box;
    my $old_records = start_afresh($release);
    my ($primary)   = $box->roles;
    my $writer      = $release->die_in_failover($step, %how);

    my $monitor = take_over($release)->await_output(qr/failover from \Q$primary\E to \S+: done/);
    my ($winner) = grep { $_->is_writable } $box->others($primary);
    $primary->host->start_sshd if $how{host_lost};
    $primary->start;

    # Commits that no client was told of may be on a lost host only.
    my $is_ahead = sub { $monitor->output =~ /\Q$primary\E stays fenced/ };
    wait_until "$primary is judged", sub { $primary->follows($winner) || $how{host_lost} && $is_ahead->() };
    $box->rebuild($primary, $winner) if $is_ahead->();
    is_intact($box, writer => $writer, primaries => [$primary, $winner], replicas => [$box->others($winner)]);
    lists_whole($box, $old_records);
    return is_settled($box, $monitor);
}

sub upgrade_in_switch ($release, $step) {
    my $box         = $release->box;
    my $old_records = start_afresh($release);
    my ($old, $new) = $box->roles;
    my $writer = $release->die_in_switch($step, $new);

    my $has_journal = $release->state_dir->child('journal.json')->exists;
    my $is_finished = $step =~ /promote|open|retire|repoint|events/;
    my $ending      = $is_finished ? qr/switch from .*: done/ : $has_journal ? qr/switch of .*: undone/ : qr/watching/;
    my $monitor     = take_over($release)->await_output($ending);
    my @primaries   = ($old, $is_finished ? $new : ());
    is_intact($box, writer => $writer, primaries => \@primaries, replicas => [$box->others($primaries[-1])]);
    lists_whole($box, $old_records);
    return is_settled($box, $monitor);
}

for my $store (@STORES) {
    subtest "$store: the released manager is killed in a failover" => sub {
        my $release = release($store, gtid => $store eq 'files');
        subtest "after $_" => \&upgrade_in_failover, $release, $_ for Regent::Test::Release::failover_steps;
        subtest
            "after $_, with the host lost" => \&upgrade_in_failover,
            $release, $_, host_lost => 1
            for qw(park promote);
    };
    subtest "$store: the released manager is killed in a switch" => sub {
        my $release = release($store, gtid => $store eq 'etcd');
        subtest "after $_" => \&upgrade_in_switch, $release, $_ for Regent::Test::Release::switch_steps;
    };
}

sub excludes ($box, $start_first, $start_second) {
    my ($primary) = $box->roles;
    my $first     = $start_first->()->await_output(qr/watching/);
    my $second    = $start_second->()->await_output(qr/standing by/);
    my $writer    = $box->writers_everywhere(pause => 0.01);
    $writer->await_acks(5);
    unlike $second->output, qr/watching/, 'the second stands by';

    $first->stop;
    $second->await_output(qr/watching/);
    $first = $start_first->()->await_output(qr/standing by/);
    $primary->crash;
    $second->await_output(qr/failover from \Q$primary\E to \S+: done/);
    my ($winner) = grep { $_->is_writable } $box->others($primary);
    $primary->start;
    is_intact($box, writer => $writer, primaries => [$primary, $winner], replicas => [$box->others($winner)]);
    unlike $first->stop->output, qr/watching|is elected/, 'the first, started again, kept out of its failover';
    return $second->stop;
}

for my $store (@STORES) {
    subtest "$store: a released and a new monitor exclude each other" => sub {
        my $release = release($store, gtid => 1);
        my $box     = $release->box;
        $release->home('released');
        my %start = (
            released => sub { $release->start('monitor', $release->etcd_flags) },
            new      => sub { take_over($release) },
        );
        for my $order ([qw(released new)], [qw(new released)]) {
            start_afresh($release);
            subtest "the $order->[0] one first" => \&excludes, $box, @start{@$order};
        }
    };
}

done_testing;
