package Regent::State::Journal;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# The record of an operation: the journal while it runs, and its entry in the history afterwards. Every field is
# declared here, with the step that writes it. Reading or writing any other dies.

use Hash::Util 'lock_ref_keys';
use List::Util qw(any first pairkeys uniq);
use Regent::State::Store;

use constant OPERATIONS => qw(Failover Switch Rejoin Reopen Reseed Repair Drain Undrain Add Remove SemiSync Degrade);

my @FIELDS = (

    # Any operation.
    id         => [create => 'its name: the time in UTC'],
    kind       => [create => 'the name of its class, in lower case'],
    started    => [create => 'the wall time'],
    phase      => [any    => 'how far it has gone; see @PHASES'],
    step       => [any    => 'the step that was running at the last save'],
    timeline   => [any    => 'a line for each step, with its times'],
    notes      => [any    => 'what an operator should look at'],
    refusals   => [any    => 'the rules that stopped it'],
    number     => [lock   => 'the promotion number'],
    primary    => [lock   => 'the primary when it began'],
    outcome    => [end    => 'done, attention, refused, undone, failed or interrupted'],
    exit       => [end    => 'the exit code for that'],
    error      => [end    => 'what stopped it'],
    seconds    => [end    => 'how long it took'],
    mismatch   => [end    => 'the servers no longer matched the journal'],
    format     => [store  => 'the version of the stored form'],
    written_by => [store  => 'the manager that sent it to etcd'],

    # The request.
    manual        => [create => 'an operator asked for it'],
    scheduled     => [create => 'the monitor started it at the time that an operator set'],
    dry_run       => [create => 'it is only planned'],
    to            => [create => 'the replica to promote'],
    accept_loss   => [create => 'go on without transactions that are out of reach'],
    skip_repoint  => [create => 'bring the other replicas level, but leave them their source'],
    kill_blockers => [create => 'end the sessions that hold a switch up'],
    wait          => [create => 'seconds to wait for them'],
    blocker_age   => [create => 'seconds after which a write counts as one'],
    detach_old    => [create => 'do not make the old primary a replica'],
    skip_lock     => [create => 'block writes without the global read lock'],
    server        => [create => 'the server that it is about, if that is not the primary'],
    rewind        => [create => 'take back what only that server has: on an order, or if no client was told'],
    upto          => [create => 'the end of its binlog in the plan to which the operator has agreed'],
    on_word       => [create => 'an operator takes the risk of what cannot be proved'],
    hold          => [create => 'who drains the server, why, since and until when'],
    force         => [create => 'go on in spite of the refusals that say so'],
    undrains      => [create => 'the rejoin is part of an undrain'],
    orphan        => [create => 'its own source, a replica, has died'],

    # A failover or a switch.
    replicas        => [lock    => 'the direct replicas that take part'],
    absent          => [lock    => 'those that cannot, and why'],
    channels        => [lock    => q{each replica's channel, as it was}],
    semisyncs       => [lock    => q{each server's semi-sync settings, as they were}],
    wanted_semisync => [lock    => 'the settings that the winner is to have'],
    last_seen       => [lock    => 'the old primary, as it was last read'],
    had_channel     => [lock    => 'it was a replica too, in a ring'],
    former_source   => [lock    => 'of which server'],
    read_only_since => [lock    => 'the replicas that were read-only, with the start time of each'],
    found_stopped   => [lock    => 'replicas that may have taken writes, and where in its binlog each would have them'],
    source_id       => [lock    => 'its server id'],
    boot_id         => [lock    => q{its host's boot id}],
    host            => [lock    => 'what can be done on that host, as its examination found'],
    winner          => [decide  => 'the replica that is promoted'],
    reason          => [decide  => 'why that one'],
    passed_over     => [decide  => 'why not each of the others'],
    warnings        => [decide  => 'what may break because of that choice'],
    withdrawing     => [fence   => 'the phase has been closing'],
    base            => [collect => q{the winner's place in the old primary's binlog}],
    collected       => [collect => 'the end of the extracts'],
    end             => [collect => 'the place at which the winner takes over'],
    extracts        => [collect => 'the kept files from base to collected'],
    lead_ins        => [collect => 'those that bring slower replicas up to base'],
    files           => [collect => 'how many have been named'],
    tail            => [collect => q{how far the old primary's binlog was read}],
    position        => [promote => q{the place in the winner's binlog at which replicas attach}],
    gtids           => [promote => q{the winner's GTIDs there}],
    flavor          => [promote => q{the winner's family}],
    winner_logs_updates => [promote => 'its binlog has what it replicated'],
    owed                => [promote => 'semi-sync settings that had to be lowered'],
    opened              => [open    => 'the phase is open'],
    opened_after        => [open    => 'seconds from the start until then'],
    published           => [open    => 'the routes have told the clients'],
    winner_lost         => [open    => 'the winner died when there was no way back'],
    unpublished         => [open    => 'a route failed to tell the clients'],
    attached            => [repoint => 'the servers that follow the winner'],
    skips_writes        => [repoint => 'the position may lie past writes that only the winner has'],
    left                => [repoint => 'those that do not, and why'],

    # A failover.
    diagnosis    => [create   => 'why the primary counts as dead'],
    detected_in  => [create   => 'seconds that this took'],
    voters       => [lock     => 'the servers whose locks count'],
    votes        => [lock     => 'how many of them are needed'],
    lease        => [lock     => q{the lease of the old primary's guard}],
    guard_voters => [lock     => 'the replicas that the guard asks'],
    assured      => [lock     => 'where the present semi-sync arrangement began'],
    assured_from => [lock     => 'the position of that'],
    watched      => [lock     => 'the evidence that what is remembered of the old primary was current'],
    unparked     => [park     => 'ackers that would follow the old primary again if they restarted'],
    past_the_cut => [freeze   => 'replicas that followed a shortened binlog: only behind, or apart from the others'],
    semisync     => [decide   => 'what semi-sync proves; see Regent::Decide::SemiSync'],
    holes        => [decide   => q{why the winner's tables may lack what it counts as applied}],
    lossy        => [decide   => 'no replica could catch up, and the loss is accepted'],
    fences       => [fence    => 'the fences that hold'],
    withdrawn    => [fence    => 'the address has been withdrawn'],
    irreversible => [fence    => 'the old primary was killed or powered off'],
    foreign      => [collect  => q{replicas that follow another history of the binlog than the winner}],
    beyond_end   => [catch_up => 'the winner has fetched by GTID what has no known place in that binlog'],
    excluded     => [catch_up => 'winners that failed, and why'],
    short        => [catch_up => 'those of them that only lacked transactions'],
    unfed        => [catch_up => 'those of them that could not take in the feed'],
    forgoes_feed => [decide   => 'no replica could, so it goes on without these files'],
    peer         => [catch_up => 'the server from which the winner is fetching by GTID'],
    hastened     => [catch_up => 'settings that are relaxed now, with their usual values'],
    unhastened   => [catch_up => 'all that ever were'],
    starved      => [catch_up => 'the winner goes without some of the extracts'],
    missing      => [catch_up => 'what is known to be lost'],
    returns      => [confirm  => 'how often the old primary came back'],
    verdict      => [repoint  => 'lossless, lost or unknown, and why'],

    # A switch.
    was_open          => [lock     => 'the old primary took writes'],
    writable_replicas => [lock     => 'replicas that were writable, and replicating, beside it'],
    was_sealed        => [lock     => 'it stopped privileged accounts'],
    old_channel       => [lock     => 'its own channel, in a ring'],
    held              => [hold     => 'the proxies may be holding their clients'],
    newest_session    => [withdraw => 'sessions after this one began under the seal'],
    late_acker        => [promote  => 'the old primary is needed as an acker, and is attached after the opening'],
    opening           => [promote  => 'the phase has been promoting'],
    blocked_for       => [open     => 'seconds without a writable primary'],

    # A rejoin, a reseed or a repair.
    role       => [lock    => 'replica, diverged replica, rewound replica, or former primary'],
    final      => [compare => 'more time cannot change the refusal'],
    rewound    => [compare => 'what is taken back: { transactions, kept, listing, doubt }'],
    borrowed   => [attach  => 'the server id to give back, and the channel to drop'],
    held_still => [attach  => 'channels that are stopped while a replica moves up'],
    donor      => [lock    => 'the server that is copied'],
    channel    => [lock    => 'the channel that the copy is to have'],
    kept       => [keep    => q{the file with the reseeded server's own transactions}],
    errant     => [lock    => q{each replica's errant transactions}],
    stuck      => [lock    => 'replicas on which gtid_strict_mode is lifted meanwhile'],

    # The other operations.
    was_drained => [lock => 'the drain that was in force before'],
    unsealed    => [lock => 'servers on which super_read_only is lifted meanwhile'],
    restarted   => [any  => 'the servers that a roll has finished'],
);

# preparing   nothing has happened that an undo does not take back
# closing     there is a winner, and the old primary is being closed
# promoting   the winner may take writes at any moment, so there is no way back
# open        it does
my @PHASES = qw(preparing closing promoting open);

async sub read_from ($store) {
    my $record = await $store->get('journal');
    return $record if !$record || any { lc($_) eq $record->{kind} } OPERATIONS;
    return Regent::State::Store::fail_as_damaged(journal => $store->file_of('journal'), 'its kind is unknown');
}

# Fields that a later release has added are kept.
sub declared ($record, %options) {
    my @names = (pairkeys(@FIELDS), $options{stored} ? keys %$record : ());
    return lock_ref_keys($record, uniq @names);
}

sub reopened ($record) {
    declared($record, stored => 1);
    $record->{published} = $record->{opened} && !$record->{unpublished} && $record->{step} ne 'open'
        if !$record->{phase};
    my $implied = _implied_phase($record);
    $record->{phase} = $implied if !$record->{phase} || !has_reached($record, $implied);
    return $record;
}

# The flags are for readers of the history, and for a manager of the first release, which knows no phase.
sub enter ($record, $phase) {
    $record->{phase}       = $phase;
    $record->{withdrawing} = 1 if $phase eq 'closing';
    $record->{opened}      = 1 if $phase eq 'open' && $record->{winner};
    delete $record->{opening};
    $record->{opening} = 1 if $record->{kind} eq 'switch' && has_reached($record, 'promoting');
    return;
}

sub has_reached ($record, $phase) { return _rank($record->{phase}) >= _rank($phase) }

sub _rank ($phase) {
    return (first { $PHASES[$_] eq $phase } 0 .. $#PHASES) // die "there is no phase '$phase'\n";
}

# For a journal that the first release wrote, or wrote last.
sub _implied_phase ($record) {
    return 'open' if $record->{opened} || $record->{kind} eq 'reopen';
    return 'promoting' if $record->{kind} eq 'failover' ? $record->{position} : $record->{opening};
    return $record->{withdrawing} ? 'closing' : 'preparing';
}

1;
