package Regent::Service::Storage;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# What is wrong with a cluster's stored files, as `status`, `check` and the alerts tell it.

use Exporter 'import';
use Regent::State::Journal;
use Regent::State::Store;
use Regent::Util::Async 'failure_of';
use Regent::Util::Error qw(error_code error_text);

our @EXPORT_OK = qw(unreadable_documents journal_blockers storage_blockers storage_warnings load_memory_if_whole);

# Resolves to { name, error } for the state and the journal, where they cannot be used.
async sub unreadable_documents ($store) {
    my %error = (
        state   => await(failure_of($store->get('state'))),
        journal => await(failure_of(Regent::State::Journal::read_from($store))),
    );
    return map { { name => $_, error => $error{$_} } } grep { $error{$_} } qw(state journal);
}

async sub journal_blockers ($store) {
    my $journal = (await $store->get('journal')->else_done(undef)) // return;
    return {
        code => 'unfinished',
        text => "the $journal->{kind} $journal->{id} is unfinished; a monitor finishes or undoes it, if it can reach"
            . q{ enough servers. 'regent abort' ends it now}
    };
}

async sub storage_blockers ($store) {
    my @blockers = map {
        { code => "unreadable_$_->{name}", file => $store->file_of($_->{name}), text => error_text($_->{error}) }
    } await unreadable_documents($store);
    my $trouble = $store->write_trouble;
    return @blockers, $trouble ? { code => 'store', text => $trouble } : ();
}

sub storage_warnings ($store) {
    return map {
        my $held = Regent::State::Store::held_in(s{.*/|\.json\..*}{}gr);
        +{
            code => 'set_aside',
            file => $_,
            text => "the damaged file $_ was set aside. It held $held. Check that, and then remove the file"
        }
    } sort $store->files_set_aside;
}

# For commands that only look: they go on without a damaged state, and report it.
async sub load_memory_if_whole ($cluster) {
    my $error = await failure_of($cluster->memory->load);
    die $error if $error && error_code($error) ne 'damaged';
    return;
}

1;
