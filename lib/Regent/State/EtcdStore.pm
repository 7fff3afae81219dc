package Regent::State::EtcdStore;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# A cluster's documents in etcd, with the local directory as their copy. Reads are local. A write goes to both,
# and etcd takes it only from the elected manager. While etcd is away, writes are local, and are sent on later.

use Regent::State::Store;
use Regent::Util::Async 'within';
use Regent::Util::Error qw(error_text fail);

# `identity` is the value of the leader key while this manager is elected.
# `name` is this manager's, and marks what it wrote.
use Class::Tiny qw(etcd files log name identity is_behind);

use constant WRITE_SECONDS => 0.5;

sub get      ($self, $name)   { return $self->files->get($name) }
sub names    ($self, $prefix) { return $self->files->names($prefix) }
sub has_file ($self, $path)   { return $self->files->has_file($path) }
sub claim    ($self)          { return $self->files->claim }

async sub put ($self, $name, $document) {
    await $self->_share($self->_change_to($name, $document));
    return await $self->files->put($name, $document);
}

async sub remove ($self, $name) {
    await $self->_share($self->etcd->remove("documents/$name"));
    return await $self->files->remove($name);
}

# Whichever side has seen the later promotion wins. That also moves a cluster's files into an empty etcd. On a tie,
# writes that etcd missed win, unless another manager has written there since.
async sub reconcile ($self) {
    my ($etcd, $files) = ($self->etcd, $self->files);
    my $shared  = await $etcd->list('documents/', keys_only => \1);
    my %number  = (shared => -1, own => -1);
    my $is_ours = await $files->get('unshared');
    for my $name (qw(state journal)) {
        my %document = (own => await($files->get($name)), shared => $shared->{$name} && await $self->_fetch($name));
        $is_ours &&= !$document{shared} || ($document{shared}{written_by} // '') eq $self->name;
        $number{$_} = $document{$_}{number}
            for grep { $document{$_} && ($document{$_}{number} // -1) > $number{$_} } keys %document;
    }
    my $own_wins = $number{own} > $number{shared} || $number{own} == $number{shared} && $is_ours;
    await($own_wins ? $self->_push($shared) : $self->_pull($shared));
    $self->is_behind(0);
    await $files->remove('unshared');
    return;
}

# For a manager that stands by, so that its history and status are of use.
async sub follow ($self) {
    return await $self->reconcile if await $self->files->get('unshared');
    return await $self->_pull(await $self->etcd->list('documents/', keys_only => \1));
}

async sub _fetch ($self, $name) {
    my $entry = (await $self->etcd->list("documents/$name"))->{''};
    return $entry && Regent::State::Store::decode_document($entry->{value}, $self->etcd->key("documents/$name"));
}

async sub _pull ($self, $shared) {
    for my $name (grep { ($self->{revision}{$_} // 0) != $shared->{$_}{revision} } sort keys %$shared) {
        await $self->files->put($name, (await $self->_fetch($name)) // next) if $name =~ /\A[\w.-]+\z/a;
        $self->{revision}{$name} = $shared->{$name}{revision};
    }
    await $self->files->remove('journal') if !$shared->{journal} && await $self->files->get('journal');
    return;
}

async sub _push ($self, $shared) {
    my $etcd  = $self->etcd;
    my @names = ((grep { !$shared->{$_} } await $self->files->names('history-')), qw(state journal));
    for my $name (@names) {
        my $document = await $self->files->get($name);
        await $etcd->transact([], $document ? $self->_change_to($name, $document) : $etcd->remove("documents/$name"));
    }
    return;
}

sub _change_to ($self, $name, $document) {
    return $self->etcd->put("documents/$name",
        Regent::State::Store::encode_document({ %$document, written_by => $self->name }));
}

async sub _share ($self, $change) {
    delete $self->{revision};
    fail(lock => 'this manager is not the elected one') if !$self->identity;
    return                                              if $self->is_behind;
    my $is_taken = eval {
        await within(
            WRITE_SECONDS,
            $self->etcd->transact([$self->etcd->holds(leader => $self->identity)], $change),
            'etcd did not answer'
        );
    };
    if (!defined $is_taken) {
        $self->log->warning(error_text($@) . '; going on with the local journal');
        $self->is_behind(1);
        return await $self->files->put(unshared => {});
    }
    return $is_taken || fail(lock => 'this manager is no longer the elected one');
}

1;
