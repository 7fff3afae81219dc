package Regent::Route::Etcd;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

use parent 'Regent::Route::KeyValue';

use Regent::Util::Etcd;
use Regent::Util::Json 'public_json';

use Class::Tiny {
    etcd => sub ($self) {
        Regent::Util::Etcd->new(urls => $self->cluster->config->get('publish_etcd'), config => $self->cluster->config);
    }
};

async sub fetch ($self) {
    my $entry = (await $self->etcd->list('primary'))->{''};
    return $entry ? @$entry{qw(value revision)} : ('', 0);
}

sub replace ($self, $entry, $version) {
    return $self->etcd->transact([$self->etcd->unchanged(primary => $version)],
        $self->etcd->put(primary => public_json($entry, 1)));
}

1;
