package Regent::State::EtcdStore;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# A cluster's documents in etcd, with the local directory as their copy. Reads are local. A write goes to both,
# and etcd takes it only from the elected manager. While etcd is away, writes are local, and are sent on later.

use Regent::State::Store;
use Regent::Util::Async qw(failure_of within);
use Regent::Util::Error qw(error_code error_text fail);

# `identity` is the value of the leader key while this manager is elected.
# `name` is this manager's, and marks what it wrote.
use Class::Tiny qw(etcd files log name identity is_behind);

use constant WRITE_SECONDS => 0.5;

sub get             ($self, $name)   { return $self->files->get($name) }
sub names           ($self, $prefix) { return $self->files->names($prefix) }
sub has_file        ($self, $path)   { return $self->files->has_file($path) }
sub put_file        ($self, @file)   { return $self->files->put_file(@file) }
sub claim           ($self)          { return $self->files->claim }
sub file_of         ($self, $name)   { return $self->files->file_of($name) }
sub text_of         ($self, $name)   { return $self->files->text_of($name) }
sub reserve         ($self)          { return $self->files->reserve }
sub write_trouble   ($self)          { return $self->files->write_trouble }
sub files_set_aside ($self)          { return $self->files->files_set_aside }

async sub put ($self, $name, $document) {
    await $self->_share($self->_change_to($name, $document));
    return await $self->files->put($name, $document);
}

async sub remove ($self, $name) {
    await $self->_share($self->etcd->remove("documents/$name"));
    return await $self->files->remove($name);
}

# Otherwise the damaged document would come back from etcd.
async sub set_aside ($self, $name) {
    await $self->_share($self->etcd->remove("documents/$name")) if $self->identity;
    return await $self->files->set_aside($name);
}

# Etcd's copy is as good as the damaged one was, unless etcd has missed writes.
async sub restore ($self, $name) {
    return 0 if await $self->_has_unshared;
    my $document = (await $self->_fetch($name)->else_done(undef)) // return 0;
    await $self->files->set_aside($name);
    await $self->files->put($name, $document);
    return 1;
}

# Whichever side has seen the later promotion wins. That also moves a cluster's files into an empty etcd. On a tie,
# writes that etcd missed win, unless another manager has written there since.
async sub reconcile ($self) {
    my ($etcd, $files) = ($self->etcd, $self->files);
    my $shared  = await $etcd->list('documents/', keys_only => \1);
    my %number  = (shared => -1, own => -1);
    my $is_ours = await $self->_has_unshared;
    for my $name (qw(state journal)) {
        my %document = (own => await _unless_damaged($files->get($name)));
        $document{shared} = $shared->{$name} && await _unless_damaged($self->_fetch($name));

        # A number that cannot be read may be the higher one.
        $document{shared} //= { number => ($document{own} // {})->{number} } if $shared->{$name};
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
    return await $self->reconcile if await $self->_has_unshared;
    return await $self->_pull(await $self->etcd->list('documents/', keys_only => \1));
}

async sub _has_unshared ($self) {
    my @names = await $self->files->names('unshared');
    return scalar @names;
}

sub _unless_damaged ($reading) {
    return $reading->else(
        sub ($error, @) { error_code($error) eq 'damaged' ? Future->done(undef) : Future->fail($error) });
}

# One past operation never holds up the rest, whatever is wrong with it.
async sub _is_unusable ($name, $reading) {
    my $error = (await failure_of($reading)) // return 0;
    return error_code($error) eq 'damaged' || $name =~ /\Ahistory-/;
}

async sub _fetch_text ($self, $name) {
    my $entry = (await $self->etcd->list("documents/$name"))->{''};
    return $entry && $entry->{value};
}

async sub _fetch ($self, $name) { return await $self->_decoded($name, await $self->_fetch_text($name)) }

sub _decoded ($self, $name, $text) {
    my $origin = $self->etcd->key("documents/$name");
    return Future->done(undef) if !defined $text;
    return Future->call(sub () { Future->done(Regent::State::Store::decode_document($name, $text, $origin)) });
}

async sub _pull ($self, $shared) {
    for my $name (grep { ($self->{revision}{$_} // 0) != $shared->{$_}{revision} } sort keys %$shared) {
        await $self->_copy_here($name) if $name =~ /\A[\w.-]+\z/a;
        $self->{revision}{$name} = $shared->{$name}{revision};
    }
    await $self->files->remove('journal') if !$shared->{journal} && await _unless_damaged($self->files->get('journal'));
    return;
}

# Damage is copied too, to be dealt with like any other. But a good copy is kept, except of the journal, whose
# earlier steps would mislead.
async sub _copy_here ($self, $name) {
    my $files   = $self->files;
    my $text    = (await $self->_fetch_text($name)) // return;
    my $reading = $self->_decoded($name, $text);
    my $own     = $files->get($name);
    if (await _is_unusable($name, $reading)) {
        $self->log->warning(error_text($reading->failure)) if $self->log->is_news("etcd $name" => $text);
        return                                             if $own->is_failed || $own->result && $name ne 'journal';
    }
    else {
        await $reading;
        await $files->set_aside($name) if await _is_unusable($name, $own);
    }
    return await $files->put_text($name, $text);
}

async sub _push ($self, $shared) {
    my $etcd  = $self->etcd;
    my @names = ((grep { !$shared->{$_} } await $self->files->names('history-')), qw(state journal));
    for my $name (@names) {
        my $reading = $self->files->get($name);
        next if await _is_unusable($name, $reading);
        my $document = await $reading;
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
