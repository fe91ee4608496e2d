//! A tunnelled connection's life at its source, which moves it whenever its tunnel must be left.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use causeway_model::upkeep::BULK_MEMORY;
use futures_util::future::OptionFuture;
use tokio::time::sleep;

use crate::flows::Permission;
use crate::handover::Claim;
use crate::quota::Account;
use crate::relay::{Relay, Side, Stop};
use crate::tunnel::{self, Pipe, Tunnel};
use crate::worker::Worker;

enum Next {
    Stream(Rc<Tunnel>, Pipe, u32),
    Successor(Claim),
}

pub async fn carry(worker: &'static Worker, mut relay: Box<Relay>, mut tunnel: Rc<Tunnel>) {
    let ended = follow(worker, &mut relay, &mut tunnel).await;
    drop(tunnel);
    match ended {
        Ok(claim) => Box::pin(hand_over(relay, claim)).await,
        Err(stop) => drop(Box::pin(relay.close(stop)).await),
    }
}

/// Runs the relay until it stops, or the next proxy is ready for it.
pub async fn follow<S: Side>(
    worker: &'static Worker,
    relay: &mut Relay<S>,
    tunnel: &mut Rc<Tunnel>,
) -> Result<Claim, Stop> {
    let mut bulk = None;
    relay.watch_for_bulk(true);
    loop {
        let quiet = OptionFuture::from(bulk.as_ref().map(|_| Box::pin(sleep(BULK_MEMORY))));
        tokio::select! {
            biased;
            stop = relay.run() => match stop {
                Stop::Bulk => {
                    bulk.get_or_insert_with(|| tunnel.carry_bulk());
                    if !tunnel.is_to_be_left(true, S::CAN_BE_HANDED_OVER) {
                        continue;
                    }
                }
                stop => return Err(stop),
            },
            () = tunnel.must_be_left(bulk.is_some(), S::CAN_BE_HANDED_OVER) => {}
            Some(()) = quiet => {
                bulk = None;
                continue;
            }
        }
        relay.watch_for_bulk(false);
        let next = Box::pin(find_next(
            worker,
            tunnel,
            relay.pass().share.account().clone(),
            S::CAN_BE_HANDED_OVER.then(|| relay.pass().permission.clone()),
        ));
        let next = tokio::select! {
            biased;
            stop = relay.run() => return Err(stop),
            next = next => next,
        };
        match next {
            Next::Stream(next, pipe, ticket) => {
                relay.move_to(pipe, ticket);
                relay.watch_for_bulk(true);
                (bulk, *tunnel) = (bulk.map(|_| next.carry_bulk()), next);
            }
            Next::Successor(claim) => return Ok(claim),
        }
    }
}

/// It keeps trying, while the connection goes on where it is.
async fn find_next(
    worker: &'static Worker,
    tunnel: &Tunnel,
    account: Arc<Account>,
    heritable: Option<Permission>,
) -> Next {
    loop {
        let next = match worker.node.succession.successor().zip(heritable.as_ref().and_then(Permission::flow))
        {
            Some((successor, flow)) => successor.prepare(flow, tunnel.key.address).await.map(Next::Successor),
            None => {
                let ticket = fastrand::u32(..);
                let opened = tunnel::open_for_move(worker, tunnel.key.clone(), &account, ticket).await;
                opened.map(|(next, pipe)| Next::Stream(next, pipe, ticket))
            }
        };
        match next {
            Some(next) => return next,
            None => sleep(Duration::from_millis(250)).await,
        }
    }
}

async fn hand_over(mut relay: Box<Relay>, claim: Claim) {
    relay.leave(claim.ticket);
    match relay.run().await {
        Stop::Moved(_) => relay.detach(claim.ticket).give(&claim.successor, claim.ticket).await,
        stop => {
            drop(claim);
            relay.close(stop).await;
        }
    }
}
