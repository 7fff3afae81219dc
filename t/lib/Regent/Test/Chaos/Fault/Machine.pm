package Regent::Test::Chaos::Fault::Machine;

use v5.26;
use warnings;
use experimental 'signatures';

# Servers, hosts and networks that fail.

use List::Util 'shuffle';
use Time::HiRes qw(sleep time);
use Regent::Test::Chaos::Operator;

sub faults ($class, %) {
    return (
        'kill primary'                 => sub ($round) { $round->crash_primary },
        'kill and restart primary'     => sub ($round) { $round->primary->crash },
        'freeze primary'               => \&freeze_primary,
        'short freeze'                 => \&short_freeze,
        'kill replica'                 => \&kill_replica,
        'lag, then kill primary'       => \&lag_and_crash,
        'partition'                    => sub ($round) { partition($round, 'both') },
        'one-way partition'            => sub ($round) { partition($round, $round->pick(qw(in out))) },
        'short partition'              => \&short_partition,
        'replica loses primary'        => \&replica_loses_primary,
        'power cut of primary'         => \&power_cut_of_primary,
        'power cut of replica'         => \&power_cut_of_replica,
        'power cut of all'             => \&power_cut_of_all,
        'old primary boots writable'   => \&old_primary_boots_writable,
        'replica boots writable'       => \&replica_boots_writable,
        'old primary has short binlog' => \&old_primary_has_short_binlog,
    );
}

sub freeze_primary ($round) {
    $round->primary->freeze;
    return $round->await_successor;
}

sub short_freeze ($round) {
    $round->primary->freeze;
    return sleep 1 + rand 1.2;
}

# Without GTIDs, a MariaDB replica does not keep its position together with its data.
sub lose_position ($round, @replicas) {
    return if $round->stage->gtid;
    return $round->mark(spoilt => grep { $_->software->is_mariadb } @replicas);
}

sub kill_replica ($round) {
    $round->keeps_primary(1);
    lose_position($round, $round->replica);
    $round->replica->crash;
    return $round->await_writes;
}

sub lag_and_crash ($round) {
    $round->lab->cut($round->replica->host, 'in', $round->primary->host);
    $round->await_writes;
    $round->primary->crash;
    return $round->await_successor;
}

sub partition ($round, $direction) {
    $round->stage->isolate($round->primary, $direction);
    return $round->await_successor;
}

sub short_partition ($round) {
    $round->stage->isolate($round->primary);
    return sleep 1 + rand 1.5;
}

sub replica_loses_primary ($round) {
    $round->keeps_primary(1);
    $round->lab->cut($round->replica->host, 'both', $round->primary->host);
    return sleep 2;
}

sub power_cut_of_primary ($round) {
    $round->lab->cut_power($round->primary);
    return $round->await_successor;
}

sub power_cut_of_replica ($round) {
    $round->keeps_primary(1);
    lose_position($round, $round->replica);
    $round->lab->cut_power($round->replica);
    return $round->await_writes;
}

sub power_cut_of_all ($round) {
    lose_position($round, $round->replicas);
    $round->lab->cut_power($round->stage->databases);
    my @order = shuffle $round->stage->databases;
    for my $database (@order) {
        $round->lab->boot_host($database);
        $database->launch;
        sleep rand 0.5;
    }
    $_->await_start for @order;
    return;
}

sub boot_writable ($database) { return $database->start(read_only => undef, super_read_only => undef) }

sub old_primary_boots_writable ($round) {
    $round->crash_primary or return;
    my $boot = time;
    boot_writable($round->primary);
    return $round->await_demotion($round->primary, $boot);
}

# Regent may close it, or leave that to the operator; but then status must say so.
sub replica_boots_writable ($round) {
    my ($stage, $replica) = ($round->stage, $round->replica);
    $round->keeps_primary(1);
    $replica->shut_down;
    my $window = $round->window(stray => $replica);
    boot_writable($replica);
    if (!$round->within(1.5, sub { !$replica->is_writable })) {
        $stage->status;
        $round->breach('one writer', "status is green while the replica $replica takes writes")
            if $stage->is_green && $replica->is_writable;
        $replica->sql('SET GLOBAL read_only = 1');
    }
    $window->{until} = time;
    my $operator = Regent::Test::Chaos::Operator->new(round => $round);
    return $operator->has_own_rows($replica, $round->primary) && $operator->rebuild($round->primary, $replica);
}

# Its tables then hold rows that its binlog does not.
sub old_primary_has_short_binlog ($round) {
    my $primary = $round->primary;
    my $end     = $primary->binlog_position;
    $round->await_writes;
    $round->crash_primary or return;
    $round->within(5, sub { $round->verdicts });
    $round->mark(spoilt => $primary);
    return $primary->cut_binlog($end);
}

1;
